"""What the check consists of, most important first, since the last may run out of time."""

import json
import math
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import surroundings
from runner import Part, PartFailure

COMPARE = Path(__file__).resolve().parents[2] / "bench/compare/compare.py"


@dataclass(frozen=True)
class Programs:
    """Paths within a build folder or a pack."""

    millrace: str
    backend_suite: str
    runtime_suite: str
    device_bench: str
    nccl_pair: str


REAL = Programs(
    "bin/millrace",
    "tests/backend_suite_gpu",
    "tests/runtime_suite_gpu",
    "bench/device_bench",
    "tests/nccl_pair_gpu",
)
SIMULATED = Programs(
    "bin/millrace-simgpu",
    "tests/backend_suite_simgpu",
    "tests/runtime_suite_simgpu",
    "bench/device_bench_simgpu",
    "tests/nccl_pair_simgpu",
)


def judge_suite(outputs: Sequence[str]) -> str:
    counts = dict(
        (word, int(count)) for word, count in re.findall(r"(PASSED|SKIPPED) +\] (\d+) ", outputs[0])
    )
    if counts["PASSED"] == 0:
        raise PartFailure("no test ran")
    return f"{counts['PASSED']} tests passed, {counts.get('SKIPPED', 0)} skipped"


def judge_pipeline(outputs: Sequence[str]) -> str:
    whole, *others = (json.loads(output)["losses"] for output in outputs)
    if not whole or not all(map(math.isfinite, whole)) or any(run != whole for run in others):
        raise PartFailure(f"one stage gives the losses {whole}, and two give {others}")
    return f"{len(whole)} losses equal those of one stage, with and without graphs"


def judge_kernels(outputs: Sequence[str]) -> str:
    return f"{outputs[0].count('/manual_time')} results checked, then timed"


def row_summary(row: Mapping[str, Any]) -> str:
    if row["verdict"] == "rehearsed":
        return f"{row['name']}: rehearsed"
    ratio = row["ratio"] and f"a ratio of {row['ratio']:.2f} for a target of {row['target']}"
    return f"{row['name']}: {', '.join(filter(None, (row['ours'], ratio, row['verdict'])))}"


class Check:
    def __init__(self, folder: Path, simulated: bool, scratch: Path) -> None:
        self.folder = folder
        self.simulated = simulated
        self.scratch = scratch
        self.programs = SIMULATED if simulated else REAL
        self.python = surroundings.torch_python()
        self.gpus: list[str] = []  # The usable ones, once the part `devices` has run.
        self.precision = "fp32"
        self.environment = {"XDG_CACHE_HOME": str(scratch)}  # Autotuning starts afresh.
        if (folder / "packed-libraries").is_dir():
            path = surroundings.library_path(folder / "packed-libraries", self.python)
            self.environment["LD_LIBRARY_PATH"] = path

    def command(self, program: str, arguments: str) -> list[str]:
        return [str(self.folder / program), *arguments.split()]

    def millrace(self, arguments: str) -> list[str]:
        return self.command(self.programs.millrace, arguments)

    def devices(self) -> Part:
        def judge(outputs: Sequence[str]) -> str:
            listed = json.loads(outputs[1])["hardware"]["devices"]
            gpus = [device for device in listed if device["name"].startswith("cuda:")]
            usable = [gpu for gpu in gpus if not gpu.get("problem")]
            if not usable:
                causes = "".join(f"; {gpu['name']}: {gpu['problem']}" for gpu in gpus)
                raise PartFailure(f"there is no usable GPU{causes}")
            self.gpus = [gpu["name"] for gpu in usable]
            if all("bf16" in gpu["precisions"] for gpu in usable):
                self.precision = "bf16"
            return ", ".join(f"{gpu['name']} {gpu['description']}" for gpu in usable)

        commands = [self.millrace("devices"), self.millrace("devices --json")]
        if not self.simulated and shutil.which("nvidia-smi"):
            commands.append(["nvidia-smi"])
        return Part("devices", 30, commands, judge, environment=self.environment)

    def parts(self) -> list[Part]:
        """Those that follow `devices`."""
        gpus = self.gpus or ["cuda:0"]
        rest = [
            Part("selftest", 60, [self.millrace("selftest")]),
            self.suite("backend-suite", self.programs.backend_suite, "Backend.*"),
            self.suite("runtime-suite", self.programs.runtime_suite, "*.Clipping*:Replicas.*"),
            self.pipeline(gpus),
            self.pair("two-nccl-processes", "*Replicas*"),
            self.pair("two-process-pipeline", "*Pipeline*"),
            self.comparison("bench-eager", 200, "gpu-eager|gpu-small"),
            self.microbenchmarks("kernels", "/kernel/|/one_device"),
            *self.sanitizers(gpus),
            self.comparison("bench-two-gpus", 90, "gpu-stages|gpu-replicas", "--no-search"),
            self.compiled(),
            self.microbenchmarks("microbenchmarks", "-/kernel/|/one_device"),
            self.comparison("bench-kernels", 90, "gpu-kernels"),
        ]
        for part in rest:
            part.environment = part.environment or self.environment
            if not self.gpus:
                part.obstacle = "no usable GPU was found"
        return rest

    def suite(self, name: str, program: str, rehearsed: str) -> Part:
        chosen = rehearsed if self.simulated else "*"
        command = self.command(program, f"--gtest_brief=1 --gtest_filter={chosen}")
        return Part(name, 90, [command], judge_suite)

    def pair(self, name: str, chosen: str) -> Part:
        command = self.command(self.programs.nccl_pair, f"--gtest_brief=1 --gtest_filter={chosen}")
        return Part(name, 60, [command], judge_suite)

    def training(self, devices: Sequence[str], extra: str = "") -> list[str]:
        model = (
            "cnn --image-size 8 --widths 8,8,8" if self.simulated else "resnet18 --image-size 64"
        )
        return self.millrace(
            f"train --model {model} --classes 10 --data synthetic --batch 16 --micro-batches 4 "
            f"--steps 4 --clip-grad-norm 1 --precision {self.precision} --stages {len(devices)} "
            f"--devices {','.join(devices)} {extra}"
        )

    def pipeline(self, gpus: list[str]) -> Part:
        pair = (gpus * 2)[:2]
        commands = [
            self.training(pair[:1], "--json"),
            self.training(pair, "--json"),
            self.training(pair, "--json --no-graphs"),
        ]
        return Part("pipeline", 40, commands, judge_pipeline)

    def microbenchmarks(self, name: str, chosen: str) -> Part:
        arguments = f"--benchmark_filter={chosen} --benchmark_counters_tabular=true"
        return Part(name, 120, [self.command(self.programs.device_bench, arguments)], judge_kernels)

    def sanitizers(self, gpus: list[str]) -> list[Part]:
        sanitizer = surroundings.compute_sanitizer()
        subjects = {
            "selftest": self.millrace(f"selftest --devices {gpus[0]}"),
            "training": self.training((gpus * 2)[:2], "--no-graphs"),
        }
        # The backend expects some calls to fail. Races are sought in our own kernels only. The
        # self-test fills all its memory, which leaves nothing for initcheck to find.
        runs = (
            ("memcheck", "selftest", "--report-api-errors no"),
            ("memcheck", "training", "--report-api-errors no"),
            ("racecheck", "selftest", "--kernel-name kns=millrace"),
            ("initcheck", "training", ""),
        )
        obstacle = "" if sanitizer else "compute-sanitizer is neither on PATH nor in the toolkit"
        if self.simulated:
            obstacle = "compute-sanitizer needs a real GPU"
        parts = []
        for tool, subject, flags in runs:
            command = [sanitizer, "--tool", tool, "--error-exitcode", "9", *flags.split()]
            parts.append(
                Part(f"{tool}-{subject}", 60, [command + subjects[subject]], obstacle=obstacle)
            )
        return parts

    def comparison(self, name: str, limit: float, rows: str, *flags: str) -> Part:
        """One round of some rows of `./run bench`."""
        output = self.scratch / f"{name}.json"
        command = [sys.executable, "-B", str(COMPARE), "--programs", str(self.folder), *flags]
        command += ["--rows", rows, "--rounds", "1", "--output", str(output)]
        command += ["--settings", str(self.scratch / "settings.json")]
        command += self.simulated * ["--simulated"]
        environment = dict(self.environment)
        if path := environment.pop("LD_LIBRARY_PATH", ""):  # PyTorch keeps its own libraries.
            command += ["--library-path", path]

        def judge(_: Sequence[str]) -> str:
            return "; ".join(map(row_summary, json.loads(output.read_text())["rows"]))

        return Part(name, limit, [command], judge, environment=environment)

    def compiled(self) -> Part:
        part = self.comparison("bench-compiled", 200, "gpu-compiled", "--no-search")
        if not self.simulated and not surroundings.has_c_compiler():
            part.obstacle = "torch.compile needs a C compiler"
        return part
