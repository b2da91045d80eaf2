"""Makes variants of the test programs of a finished Ninja build, which it leaves as it is.

A variant has a few units compiled anew and linked ahead of everything else, so that their
definitions win. That takes seconds where a second build tree takes minutes.
"""

import json
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The target whose flags each folder's sources are compiled with, for the simulated GPU.
TARGETS = {
    "kernels/cuda": "millrace_simgpu",
    "src/backend/cuda": "millrace_cuda",
    "src/runtime": "millrace_runtime",
    "src/train": "millrace_train",
}


class Build:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.entries = json.loads((folder / "compile_commands.json").read_text())

    def entry(self, source_folder: str) -> dict[str, str]:
        """The first unit of the target that holds a folder's sources."""
        marker = f"/{TARGETS[source_folder]}.dir/"
        return next(entry for entry in self.entries if marker in entry["command"])

    def compile(self, like: str, source: Path, output: Path, flags: Sequence[str]) -> None:
        """Compiles with the flags of the folder `like`, which `flags` override."""
        compiler, *words = shlex.split(self.entry(like)["command"])
        includes = [flag for flag in flags if flag.startswith("-I")]
        usual = words[: words.index("-o")]
        files = ["-o", str(output), "-c", "-x", "c++", str(source)]
        subprocess.run([compiler, *includes, *usual, *flags, "-w", *files], check=True)

    def link(self, program: str, first: Sequence[str], output: Path) -> None:
        line = subprocess.check_output(
            ["ninja", "-t", "commands", "-s", f"tests/{program}"], cwd=self.folder, text=True
        )
        compiler, *words = [word for word in shlex.split(line) if word not in (":", "&&")]
        words = [word for word in words if "--dependency-file" not in word]
        words[words.index("-o") + 1] = str(output)
        subprocess.run(
            [compiler, "-Wl,--allow-multiple-definition", *first, *words],
            cwd=self.folder,
            check=True,
        )
