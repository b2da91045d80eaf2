"""What the tests of packaging share: a folder outside the checkout, and a new user's shell."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MILLRACE_BUILD", ROOT / "build"))
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
JOBS = os.environ.get("MILLRACE_JOBS", "2")

needs_fashion_mnist = unittest.skipUnless(
    FASHION_MNIST.is_dir(), "it needs the package dataset-fashion-mnist"
)


def read_cache(build: Path) -> dict[str, str]:
    text = (build / "CMakeCache.txt").read_text()
    return dict(re.findall(r"^(\w[^:\n]*):\w+=(.*)$", text, re.M))


SETTINGS = read_cache(BUILD)
CMAKE = SETTINGS["CMAKE_COMMAND"]
COMPILER = SETTINGS["CMAKE_CXX_COMPILER"]


def environment(*, nvcc: bool = False) -> dict[str, str]:
    """This one, without what would lead a tool to the checkout or, unless asked for, to CUDA."""
    unwanted = "GIT_|CXXFLAGS|CMAKE_BUILD_TYPE" + ("" if nvcc else "|CUDA(?!_VIS)|CPATH|LIBRARY_")
    result = {name: value for name, value in os.environ.items() if not re.match(unwanted, name)}
    if not nvcc:
        result["PATH"] = os.pathsep.join(
            folder
            for folder in os.get_exec_path()
            if not shutil.which("nvcc", path=folder) or shutil.which("ld", path=folder)
        )
    return result | {"GIT_CONFIG_GLOBAL": os.devnull}


def run(
    *command: str | Path,
    cwd: Path | None = None,
    env: dict[str, str] | None = None,
    status: int = 0,
) -> str:
    """Returns what it wrote: to standard output if it succeeded, else to both streams."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=env or environment(nvcc=True),
        capture_output=True,
        text=True,
        check=False,
    )
    both = result.stdout + result.stderr
    if result.returncode != status:
        raise AssertionError(f"{shlex.join(map(str, command))}: {result.returncode}\n{both}")
    return both if status else result.stdout


def code_block(page: str, language: str, containing: str = "") -> str:
    """The first such block in a page of the manual."""
    for block in re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        if containing in block:
            return block
    raise AssertionError(f"{page} has no {language} block with '{containing}'")


@contextlib.contextmanager
def manifest_kept() -> Iterator[None]:
    """Installing overwrites the list by which a user would remove their own installation."""
    manifest = BUILD / "install_manifest.txt"
    kept = BUILD / "install_manifest.kept"
    if manifest.exists() and not kept.exists():
        manifest.rename(kept)
    try:
        yield
    finally:
        manifest.unlink(missing_ok=True)
        if kept.exists():
            kept.rename(manifest)


class Project:
    """A user's CMake project, with the compiler and the generator of the build under test."""

    def __init__(self, folder: Path, files: dict[str, str], *, nvcc: bool = False) -> None:
        self.folder = folder
        self.build_folder = folder / "build"
        self.env = environment(nvcc=nvcc)
        folder.mkdir(exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)

    def configure(self, *arguments: str, status: int = 0) -> str:
        tools = [
            f"-D{name}={SETTINGS[name]}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")
        ]
        tools += ["-G", SETTINGS["CMAKE_GENERATOR"], "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        folders = ["-S", str(self.folder), "-B", str(self.build_folder)]
        return run(CMAKE, *folders, *tools, *arguments, env=self.env, status=status)

    def build(self) -> None:
        run(CMAKE, "--build", self.build_folder, "--parallel", JOBS, env=self.env)

    def start(self, program: str) -> str:
        return run(self.build_folder / program, cwd=self.folder, env=self.env)


class OutsideTest(unittest.TestCase):
    scratch: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.scratch = Path(tempfile.mkdtemp(prefix="millrace-")).resolve()
        cls.addClassCleanup(shutil.rmtree, cls.scratch)

    def assert_trains_two_stages(self, project: Project) -> None:
        """Its program `trainer` is docs/examples/minimal.cpp."""
        output = project.start("trainer")
        self.assertGreater(float(output.split("accuracy")[1]), 0.9, output)
        self.assertIn(b'"fc2.weight"', (project.folder / "cnn.safetensors").read_bytes())


def example(name: str) -> str:
    return (ROOT / "docs/examples" / name).read_text()
