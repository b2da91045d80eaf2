"""Times Millrace and PyTorch in turn, on the same work and the same cores or GPUs."""

import argparse
import dataclasses
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from remembered import Remembered
from results import Record, Result, judge, ratio_table, side_table, time_text
from rows import FASHION_MNIST, Row, all_rows
from search import default_settings, search
from sides import (
    MILLRACE,
    PYTORCH,
    Failure,
    Machine,
    Run,
    Settings,
    Side,
    as_flags,
    execute,
    run_side,
)

SCHEMA_VERSION = 1
QUICK_SEARCH_STEPS = 40  # Where a step takes milliseconds.
SEARCH_AGAIN = {"millrace": [MILLRACE], "pytorch": [PYTORCH], "both": [MILLRACE, PYTORCH]}
FIND_TORCH = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("torchvision")
print(importlib.metadata.version("torch"))
"""


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    add = parser.add_argument
    add("--programs", type=Path, default=Path("build"), help=argparse.SUPPRESS)
    add("--library-path", help=argparse.SUPPRESS)  # For packed programs, and not for PyTorch.
    add("--rows", metavar="REGEX", help="the rows whose whole names match, optional ones too")
    add("--list", action="store_true", help="name the rows, and run nothing")
    add("--rounds", type=count, default=2, help="runs of each side (default 2)")
    add("--steps", type=count, help="timed steps in a run (default 3 on the CPU, 30 on GPUs)")
    add("--search-steps", type=count, default=1, help="timed ResNet steps in a trial on the CPU")
    add("--settings", type=Path, metavar="FILE", help="keeps the best (build/bench-settings.json)")
    add("--search-again", choices=SEARCH_AGAIN, help="do not take these sides' kept settings")
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--search-only", action="store_true", help="find and keep settings; measure nothing")
    amount("--no-search", action="store_true", help="where none are kept, take the defaults")
    add("--output", type=Path, metavar="FILE", help="the JSON (default build/bench.json)")
    add("--data", default=FASHION_MNIST, help="Fashion-MNIST's folder")
    add("--tiny", action="store_true", help="rehearse at sizes that measure nothing")
    add("--simulated", action="store_true", help="the same, with simulated GPUs")
    options = parser.parse_args()
    options.tiny |= options.simulated
    stem = "bench-rehearsal" if options.tiny else "bench"
    options.output = options.output or options.programs / f"{stem}.json"
    options.settings = options.settings or options.programs / f"{stem}-settings.json"
    return options


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def find_torch() -> tuple[str, str]:
    """The Python that has PyTorch, and PyTorch's version. Both are empty if there is none."""
    python = os.environ.get("MILLRACE_TORCH_PYTHON") or sys.executable
    try:
        command = [python, "-c", FIND_TORCH]
        found = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "", ""
    return python, found.stdout.strip()


def survey(options: argparse.Namespace) -> tuple[Machine, dict[str, Any]]:
    """Returns the machine, and its description for the JSON."""
    prefix = ["env", f"LD_LIBRARY_PATH={options.library_path}"] if options.library_path else []
    millrace = [*prefix, f"{options.programs}/bin/millrace{options.simulated * '-simgpu'}"]
    listing, resident = execute([*millrace, "devices", "--no-measure", "--json"])
    usable = [device for device in listing["hardware"]["devices"] if not device["problem"]]
    gpus = [device for device in usable if device["name"].startswith("cuda:")]
    python, torch_version = find_torch()
    machine = Machine(
        millrace,
        [*prefix, f"{options.programs}/bench/device_bench{options.simulated * '_simgpu'}"],
        python,
        sorted(os.sched_getaffinity(0))[: usable[-1]["threads"]],  # The cgroup may allow fewer.
        [gpu["name"] for gpu in gpus],
        options.simulated,
        options.tiny,
    )
    return machine, {
        "schema_version": SCHEMA_VERSION,
        "command": shlex.join(["./run", "bench", *sys.argv[1:]]),
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "rehearsal": options.tiny,
        "versions": {"Millrace": listing["version"]}
        | ({"PyTorch": torch_version} if python else {}),
        "system": platform.platform(),
        "hardware": listing["hardware"],
        "gpu_precision": "bf16" if all("bf16" in gpu["precisions"] for gpu in gpus) else "fp32",
        "millrace_baseline_bytes": resident,
    }


def choose_rows(rows: Sequence[Row], pattern: str | None) -> list[Row]:
    if pattern is None:
        return [row for row in rows if not row.optional]
    chosen = [row for row in rows if re.fullmatch(pattern, row.name)]
    if not chosen:
        names = ", ".join(row.name for row in rows)
        raise ValueError(f"no row matches '{pattern}'; they are {names}")
    return chosen


def find_settings(machine: Machine, side: Side, record: Record, search_steps: int) -> Settings:
    work = side.work
    quick = work.data or side.gpus
    steps = min(work.steps, QUICK_SEARCH_STEPS) if quick else search_steps
    brief = dataclasses.replace(side, work=dataclasses.replace(work, steps=steps))

    def attempt(settings: Settings) -> Run:
        what = f"search {side.name} {' '.join(as_flags(settings))}"
        try:
            run = run_side(machine, brief, settings)
        except Failure as failure:
            say(f"{what}: passed over: {str(failure).splitlines()[-1]}")
            raise
        say(f"{what}: {time_text(run.seconds)}")
        return run

    return search(side, attempt, record.trials)


def with_known_allocator(side: Side, others: Sequence[Side], remembered: Remembered) -> Side:
    """The first side to compare the allocators decides for all that have its model."""
    for other in others:
        known = remembered.get(other) or {}
        if other.work.model == side.work.model and "allocator" in known:
            only = [{"allocator": known["allocator"]}]
            axes = [only if "allocator" in axis[0] else axis for axis in side.axes]
            return dataclasses.replace(side, axes=axes)
    return side


def settle(
    machine: Machine,
    sides: Sequence[Side],
    every_side: Sequence[Side],
    records: Mapping[str, Record],
    remembered: Remembered,
    options: argparse.Namespace,
) -> None:
    """Gives each side its settings: those that were kept, else those that a search finds."""
    for side in sides:
        if side.program in SEARCH_AGAIN.get(options.search_again, []):
            remembered.forget(side)
    for side in sides:
        record = records[side.name]
        narrowed = with_known_allocator(side, every_side, remembered)
        if (kept := remembered.get(side)) is not None:
            record.settings, record.origin = kept, "an earlier search"
        elif options.no_search or not side.axes:
            record.settings = default_settings(narrowed)
            record.origin = "the defaults" if side.axes else "the row"
        else:
            try:
                record.settings = find_settings(machine, narrowed, record, options.search_steps)
                record.origin = "a search"
                remembered.put(side, record.settings)
            except Failure as failure:
                record.failure = str(failure)
                say(f"{side.name}: {failure}")


def run_round(
    machine: Machine, sides: Sequence[Side], records: Mapping[str, Record], index: int
) -> None:
    # Going back and forth cancels a steady drift.
    for side in sides[:: -1 if index % 2 else 1]:
        record = records[side.name]
        if record.failure or (side.once and record.runs):
            continue
        try:
            record.runs.append(run_side(machine, side, record.settings))
        except Failure as failure:
            record.failure = str(failure)
            say(f"{side.name}: {failure}")
            continue
        seconds = record.runs[-1].seconds
        say(f"round {index + 1} {side.name}: {time_text(seconds) if seconds else 'done'}")


def report(
    rows: Sequence[Row],
    results: Mapping[str, Result],
    records: Mapping[str, Record],
    context: Mapping[str, Any],
) -> str:
    devices = context["hardware"]["devices"]
    cards = ", ".join(sorted({device["description"] for device in devices[:-1]}))
    versions = ", ".join(f"{name} {version}" for name, version in context["versions"].items())
    blocks = [f"{versions}; {context['date']}. Medians, with the least and the most in brackets."]
    if context["rehearsal"]:
        blocks.insert(0, "**A rehearsal at tiny sizes. Nothing here is a measurement.**")
    gpus = "GPUs" + (f" ({cards})" if cards else "")
    places = [f"the CPU ({devices[-1]['description']})", gpus]
    if context["hardware"]["simulated"]:
        places[1] = "simulated GPUs, with PyTorch on the CPU"
    for on_gpus, place in enumerate(places):
        group = [row for row in rows if bool(row.ours.gpus) == on_gpus]
        if group:
            work = min((row.ours.work for row in group), key=lambda each: each.batch)
            batch = "" if on_gpus else f", batch {work.batch}"
            what = f"{work.model}, {work.image_size} px{batch}, Adam, {work.precision}"
            blocks += [f"On {place}: {what}.", ratio_table(group, results)]
    blocks.append(side_table(sides_of(rows), records))
    return "\n\n".join(filter(None, blocks))


def sides_of(rows: Sequence[Row]) -> list[Side]:
    return list({side.name: side for row in rows for side in row.sides()}.values())


def add_baselines(sides: Sequence[Side], records: Mapping[str, Record], context: Any) -> None:
    for side in sides:
        for run in records[side.name].runs:
            if side.program == MILLRACE and not side.gpus:
                processes = int(side.fixed.get("processes", 1))
                run.details["baseline_bytes"] = processes * context["millrace_baseline_bytes"]


class Interrupted(BaseException):
    """Holds the signal's number. As an exception, it also ends the side that is running."""


def interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


def main(options: argparse.Namespace) -> int:
    start = time.monotonic()
    machine, context = survey(options)
    every_row = all_rows(options.tiny, options.steps, options.data, context["gpu_precision"])
    if options.list:
        print("\n".join(f"{r.name:18}{r.title}{r.optional * ' (optional)'}" for r in every_row))
        return 0
    rows = choose_rows(every_row, options.rows)
    hardware = [device["description"] for device in context["hardware"]["devices"]]
    remembered = Remembered(options.settings, hardware, context["versions"].get("PyTorch", ""))
    options.output.open("a").close()  # Refuses a bad path before the wait.

    sides = sides_of(rows)
    records = {side.name: Record(obstacle=machine.obstacle(side)) for side in sides}
    ready = sides_of([row for row in rows if not records[row.ours.name].obstacle])
    ready = [side for side in ready if not records[side.name].obstacle]
    status = 0
    try:
        settle(machine, ready, sides_of(every_row), records, remembered, options)
        if options.search_only:
            say(f"after {time.monotonic() - start:.0f} s, the settings are in {options.settings}")
            return int(any(record.failure for record in records.values()))
        for index in range(options.rounds):
            run_round(machine, ready, records, index)
    except Interrupted as signalled:  # What was measured so far is still reported.
        status = 128 + signalled.args[0]

    add_baselines(sides, records, context)
    results = {row.name: judge(row, records, options.tiny) for row in rows}
    context["rows"] = [dataclasses.asdict(result) for result in results.values()]
    context["sides"] = {name: dataclasses.asdict(record) for name, record in records.items()}
    options.output.write_text(json.dumps(context, indent=1) + "\n", encoding="utf-8")
    say(f"after {time.monotonic() - start:.0f} s, the raw times are in {options.output}")
    print(report(rows, results, records, context))
    return status or int(any(result.failed for result in results.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    try:
        sys.exit(main(parse_arguments()))
    except Interrupted as signalled:
        sys.exit(128 + signalled.args[0])
    except (Failure, OSError, ValueError, re.error) as error:
        say(f"bench: {error}")
        sys.exit(2)
