"""Finds what the check needs on the machine: NVIDIA's libraries and tools, and PyTorch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# Importing PyTorch takes seconds, so this only looks for it.
FIND_LIBRARIES = """
import importlib.util, pathlib
spec = importlib.util.find_spec("nvidia")
for root in spec.submodule_search_locations if spec else ():
    for folder in sorted(pathlib.Path(root).glob("*/lib")):
        print(folder)
"""


def ask(python: str, script: str) -> list[str]:
    try:
        return subprocess.check_output([python, "-c", script], text=True, timeout=20).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def torch_python() -> str:
    return os.environ.get("MILLRACE_TORCH_PYTHON") or sys.executable


def toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")


def library_path(packed: Path, python: str) -> str:
    """The LD_LIBRARY_PATH for packed programs.

    pip's packages come before the system's, so that PyTorch and Millrace use one cuDNN. Its cuDNN
    and NCCL have the same file names for CUDA 12 and 13, so they count only beside cuBLAS 13.
    """
    pip = ask(python, FIND_LIBRARIES)
    if not any((Path(folder) / "libcublas.so.13").exists() for folder in pip):
        pip = []
    folders = [str(packed), *pip, os.environ.get("LD_LIBRARY_PATH", ""), str(toolkit() / "lib64")]
    return os.pathsep.join(folder for folder in folders if folder)


def compute_sanitizer() -> str:
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path=toolkit() / "bin") or ""


def has_c_compiler() -> bool:
    return any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))
