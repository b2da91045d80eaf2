"""Packs the GPU check into a folder for a machine with no network and no build tools."""

import argparse
import dataclasses
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from parts import COMPARE, REAL, SIMULATED

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 60 << 20
# The C library must match the machine's loader. NVIDIA's are too large, and are found there.
LEFT_OUT = re.compile(r"lib(c|m|mvec|dl|rt|pthread|util)\.so|lib(cublas|cuda|cudnn|nccl|nv)")

LAUNCHER = """#!/bin/sh
# Checks Millrace on this machine's GPUs, and writes gpu-check.md in the current folder.
# It needs glibc {glibc}, Python 3.10 and NVIDIA's driver 580, or later ones, and cuBLAS 13, cuDNN 9
# and NCCL 2: the system's, or the pip packages of $MILLRACE_TORCH_PYTHON (default python3).
set -eu
unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
tar -xzf "$(dirname "$0")/programs.tar.gz" --no-same-owner -C "$unpacked"
"${{MILLRACE_TORCH_PYTHON:-python3}}" -B "$unpacked/scripts/gpu_check/gpu_check.py" \\
  --programs "$unpacked" {flags}"$@"
"""


def shared_libraries(program: Path) -> dict[str, str]:
    listing = subprocess.check_output(["ldd", program], text=True)
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", listing, re.M)
    return {name: path for name, path in found if not LEFT_OUT.match(name)}


def newest_glibc(files: list[Path]) -> str:
    headers = subprocess.check_output(["objdump", "--private-headers", *files], text=True)
    return f"2.{max(int(minor) for minor in re.findall(r'GLIBC_2[.]([0-9]+)', headers))}"


def stage(build: Path, simulated: bool, folder: Path) -> list[Path]:
    """Fills the folder, and returns its binaries."""
    files = {}
    for program in dataclasses.astuple(SIMULATED if simulated else REAL):
        files[folder / program] = build / program
        for name, path in shared_libraries(build / program).items():
            files[folder / "packed-libraries" / name] = Path(path)
    for packed, source in files.items():
        packed.parent.mkdir(exist_ok=True)
        subprocess.run(["strip", "--strip-unneeded", "-o", packed, source], check=True)
    for script in (*COMPARE.parent.glob("*.py"), *Path(__file__).resolve().parent.glob("*.py")):
        copy = folder / script.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(script, copy)
    return list(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="a build folder")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--simulated", action="store_true", help="pack a rehearsal")
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    archive = options.output / "programs.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        glibc = newest_glibc(stage(options.programs, options.simulated, Path(scratch)))
        with tarfile.open(archive, "w:gz", compresslevel=3) as tar:
            tar.add(scratch, ".")
    launcher = options.output / "gpu-check"
    launcher.write_text(LAUNCHER.format(glibc=glibc, flags=options.simulated * "--simulated "))
    launcher.chmod(0o755)

    size = archive.stat().st_size + launcher.stat().st_size
    print(f"{options.output}: {size / 2**20:.1f} MiB, for glibc {glibc} or later")
    if size >= MOST_BYTES:
        sys.exit(f"that passes {MOST_BYTES >> 20} MiB; link a smaller BLAS, or build as Release")
    print("Copy the folder to the GPU machine, and run its gpu-check.")


if __name__ == "__main__":
    main()
