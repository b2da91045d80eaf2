"""Runs clang-tidy on the translation units of a configured build.

The units are unity batches, so the headers that take most of the time are parsed once a batch.
Kernels are checked where the simulated GPU compiles them as C++, and nvcc's units are left out.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def sources_of(unit: str) -> set[Path]:
    if Path(unit).parent.name != "Unity":
        return {Path(unit)}
    return {Path(name) for name in re.findall(r'#include "(.+)"', Path(unit).read_text())}


def without_repeats(units: set[str]) -> list[str]:
    """Largest first, so that no core waits at the end. Programs that share a file check it once."""
    sources = {unit: sources_of(unit) for unit in sorted(units)}
    checked: set[Path] = set()
    kept = []
    for unit in sorted(sources, key=lambda unit: -sum(s.stat().st_size for s in sources[unit])):
        if not sources[unit] <= checked:
            kept.append(unit)
            # A file with conditions may be another text in another program.
            checked |= {source for source in sources[unit] if "#if" not in source.read_text()}
    return kept


def select_units(build: Path, pattern: str) -> list[str]:
    entries = json.loads((build / "compile_commands.json").read_text())
    units = {entry["file"] for entry in entries if "nvcc" not in entry["command"]}
    return without_repeats(
        {unit for unit in units if re.search(pattern, unit.removeprefix(str(ROOT)))}
    )


def check(build: Path, unit: str) -> bool:
    start = time.monotonic()
    result = subprocess.run(
        # The compiler's own warnings are the build's business.
        ["clang-tidy", "--quiet", f"-p={build}", "--extra-arg=-w", unit],
        capture_output=True,
        text=True,
        check=False,
    )
    passed = result.returncode == 0
    details = "" if passed else "\n" + result.stdout + result.stderr
    name = unit.removeprefix(f"{ROOT}/")
    seconds = time.monotonic() - start
    print(f"{'ok' if passed else 'FAILED':6} {seconds:3.0f} s  {name}{details}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the units' paths")
    options = parser.parse_args()

    units = select_units(options.build, options.pattern)
    if not units:
        sys.exit(f"no unit matches '{options.pattern}'; try a folder or a target, such as src/data")
    with ThreadPoolExecutor(options.jobs) as pool:
        failures = list(pool.map(lambda unit: check(options.build, unit), units)).count(False)
    if failures:
        sys.exit(f"clang-tidy found problems in {failures} of {len(units)} units")


if __name__ == "__main__":
    main()
