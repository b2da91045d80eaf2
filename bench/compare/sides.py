"""One side of a comparison: its work, its settings, and how it is run once."""

import ctypes.util
import functools
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

MILLRACE, PYTORCH, KERNELS = "Millrace", "PyTorch", "kernels"
TORCH_STEP = Path(__file__).resolve().with_name("torch_step.py")

# Flags that `millrace` and torch_step.py spell alike, and "allocator" and "processes".
Settings = Mapping[str, str | int | bool]


IMPORTED = ("mobilenet_v2", "resnext50_32x4d")  # From torchvision, through ONNX.


class Failure(Exception):
    """A side could not be measured."""


@dataclass(frozen=True)
class Work:
    model: str
    image_size: int
    batch: int
    steps: int
    warmup: int
    channels: int = 3
    classes: int = 1000
    precision: str = "fp32"
    data: str = ""  # A folder of IDX files. With one, the sum of the steps is the measurement.


@dataclass(frozen=True)
class Side:
    name: str
    program: str
    work: Work
    cores: int = 0  # That it is confined to.
    gpus: int = 0
    fixed: Settings = field(default_factory=dict)
    # What the search may vary. The first alternative of each axis is the default.
    axes: Sequence[Sequence[Settings]] = ()
    once: bool = False  # More rounds would tell nothing new.


@dataclass(frozen=True)
class Machine:
    millrace: Sequence[str]  # This and the next start a command.
    device_bench: Sequence[str]
    torch_python: str  # Empty if there is none.
    cores: Sequence[int]
    gpus: Sequence[str] = ()
    simulated: bool = False
    tiny: bool = False

    def obstacle(self, side: Side) -> str:
        """Why the side cannot run here."""
        if side.gpus > len(self.gpus):
            return "no GPU" if not self.gpus else f"needs {side.gpus} GPUs"
        if side.cores > len(self.cores):
            return f"needs {side.cores} cores"
        if (side.program == PYTORCH or side.work.model in IMPORTED) and not self.torch_python:
            return "no PyTorch; set MILLRACE_TORCH_PYTHON"
        if "processes" in side.fixed and not shutil.which("mpirun"):
            return "no mpirun"
        return ""


@dataclass
class Run:
    command: str
    seconds: list[float]
    peak_bytes: int = 0
    # From the program's JSON; see KEPT.
    details: dict[str, Any] = field(default_factory=dict)


KEPT = ("parameters", "settings", "predicted_step_seconds", "baseline_bytes", "benchmarks")


def allocators() -> dict[str, dict[str, str]]:
    """Environments for PyTorch, which allocates every tensor anew in each step."""
    # Freed memory stays in the heap, on huge pages, and so is not faulted in again.
    keep = ("mmap_max=0", f"trim_threshold={1 << 40}", f"top_pad={64 << 20}", "hugetlb=1")
    found = {
        "glibc-keep": {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in keep)},
        "default": {},
    }
    if library := ctypes.util.find_library("tcmalloc_minimal"):
        found["tcmalloc"] = {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
    return found


def as_flags(settings: Settings) -> list[str]:
    flags = []
    for name, value in settings.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is not False and value != "":
            flags += [f"--{name}", str(value)]
    return flags


def millrace_command(machine: Machine, side: Side, settings: Settings) -> list[str]:
    flags = dict(settings)
    processes = flags.pop("processes", 1)
    width = int(flags.get("stages", 1)) * int(flags.get("replicas", 1))
    width *= int(flags.get("ensemble", 1))
    if "stages" in flags:  # The processes divide them.
        width //= int(processes)
    names = machine.gpus[:width] if side.gpus else [f"cpu:{index}" for index in range(width)]
    flags["devices"] = ",".join(names)
    if side.work.data:  # `train` has no warm-up, and profiles only when it must.
        del flags["warmup"]
        flags.pop("no-predict", None)
    command = [*machine.millrace, "train" if side.work.data else "bench", "--json"]
    if processes != 1:
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        command = ["mpirun", "-n", str(processes), "--bind-to", "none", *as_root, *command]
    return command + as_flags(flags)


def torch_command(machine: Machine, side: Side, settings: Settings) -> list[str]:
    flags = dict(settings)
    allocator = str(flags.pop("allocator", "default"))
    environment = allocators().get(allocator)
    if environment is None:
        raise Failure(f"this machine lacks the allocator {allocator}; search again")
    if int(flags.get("threads", 1)) > 1:
        environment["OMP_PROC_BIND"] = "close"
    if side.gpus and not machine.simulated:
        flags["device"] = machine.gpus[0]
    prefix = ["env", *(f"{name}={value}" for name, value in environment.items())]
    return [*prefix, machine.torch_python, "-B", str(TORCH_STEP), *as_flags(flags)]


@functools.cache
def exported(python: str, work: Work) -> IO[bytes]:
    """The network as an ONNX file, which lasts as long as this program."""
    file = tempfile.NamedTemporaryFile(suffix=f"-{work.model}.onnx")  # noqa: SIM115
    words = [work.model, str(work.image_size), str(work.classes), file.name]
    script = str(TORCH_STEP.with_name("torch_export.py"))
    result = subprocess.run([python, "-B", script, *words], capture_output=True, text=True)
    if result.returncode != 0:
        raise Failure(f"{work.model} could not be exported\n{result.stderr[-2000:]}")
    return file


def command_of(machine: Machine, side: Side, settings: Settings) -> list[str]:
    if side.program == KERNELS:
        flags = [f"--devices={machine.gpus[0]}", "--benchmark_filter=/kernel/"]
        flags += ["--benchmark_format=json", *machine.tiny * ["--tiny"]]
        return [*machine.device_bench, *flags]
    work = {name.replace("_", "-"): value for name, value in vars(side.work).items()}
    if side.program == MILLRACE and side.work.model in IMPORTED:
        work["model"] = exported(machine.torch_python, side.work).name
    build = millrace_command if side.program == MILLRACE else torch_command
    command = build(machine, side, {**work, **settings})
    cores = ",".join(map(str, machine.cores[: side.cores]))
    return ["taskset", "-c", cores, *command] if cores else command


def execute(command: Sequence[str]) -> tuple[Any, int]:
    """Returns the command's JSON, and the peak resident bytes of its largest process."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=errors)
        except OSError as error:
            raise Failure(str(error)) from error
        try:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        finally:
            if process.returncode is None:
                process.terminate()
                process.wait()
        out.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            said = errors.read().strip()[-2000:]
            raise Failure(f"exit status {process.returncode} from {shlex.join(command)}\n{said}")
        try:
            return json.load(out), usage.ru_maxrss * 1024
        except ValueError as error:
            raise Failure(f"no JSON from {shlex.join(command)}") from error


def run_side(machine: Machine, side: Side, settings: Settings) -> Run:
    command = command_of(machine, side, settings)
    output, resident = execute(command)
    details = {key: output[key] for key in KEPT if key in output}
    if side.program == KERNELS:
        return Run(shlex.join(command), [], details=details)
    if side.program == PYTORCH:
        peak = output["peak_bytes"]
    elif side.gpus:
        peak = sum(output["device_bytes"])
    else:
        peak = resident * int(settings.get("processes", 1))  # As if all were the largest.
    if "losses" in output:
        details["last_loss"] = output["losses"][-1]
    return Run(shlex.join(command), output["step_times"], peak, details)
