"""FindCUDNN and FindNCCL on a mock machine: a folder outside which CMake finds nothing."""

import itertools
import os
import sys
import tempfile
import unittest
from pathlib import Path

import outside
from outside import CMAKE, ROOT, run

LISTS = """cmake_minimum_required(VERSION 3.22)
project(finder NONE)
set(CMAKE_LIBRARY_ARCHITECTURE x86_64-linux-gnu)
set(CMAKE_SIZEOF_VOID_P 8)
set(CMAKE_FIND_ROOT_PATH ${CMAKE_SOURCE_DIR})
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
find_package(CUDNN 9)
find_package(NCCL 2.14)
foreach(target version IN ZIP_LISTS targets versions)
  if(TARGET ${target})
    get_target_property(library ${target} IMPORTED_LOCATION)
    get_target_property(headers ${target} INTERFACE_INCLUDE_DIRECTORIES)
    message(STATUS "found|${${version}}|${headers}|${library}")
  endif()
endforeach()
"""
MACROS = {
    "cudnn": ("cudnn_version.h", "CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"),
    "nccl": ("nccl.h", "NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"),
}
VERSIONS = {"cudnn": "9.13.1", "nccl": "2.28.3"}
Found = list[str]


class FindModules(outside.OutsideTest):
    def setUp(self) -> None:
        self.machine = Path(tempfile.mkdtemp(dir=self.scratch))
        (self.machine / "CMakeLists.txt").write_text(LISTS)
        # A Python without packages, in place of the real machine's.
        run(sys.executable, "-m", "venv", "--without-pip", self.machine / "venv")
        self.env = {"PATH": f"{self.machine}/venv/bin{os.pathsep}{os.environ['PATH']}"}

    def put(self, name: str, headers: str, libraries: str, version: str = "") -> Found:
        """As in NVIDIA's wheels, a library under site-packages has only its versioned name."""
        version = version or VERSIONS[name]
        header, *macros = MACROS[name]
        numbers = version.split(".")
        ending = f".{numbers[0]}" if "site-packages" in libraries else ""
        library = self.machine / libraries / f"lib{name}.so{ending}"
        for folder in (headers, libraries):
            (self.machine / folder).mkdir(parents=True, exist_ok=True)
        library.touch()
        lines = itertools.starmap("#define {} {}\n".format, zip(macros, numbers, strict=True))
        (self.machine / headers / header).write_text("".join(lines))
        return [version, str(self.machine / headers), str(library)]

    def put_both(self, headers: str, libraries: str) -> list[Found]:
        return [self.put(name, headers.format(name), libraries.format(name)) for name in MACROS]

    def put_wheels(self) -> list[Found]:
        packages = next(self.machine.glob("venv/lib/*/site-packages")).relative_to(self.machine)
        return self.put_both(f"{packages}/nvidia/{{}}/include", f"{packages}/nvidia/{{}}/lib")

    def find(self, *arguments: str) -> list[Found]:
        arguments += ("-Dtargets=CUDNN::cudnn;NCCL::nccl", "-Dversions=CUDNN_VERSION;NCCL_VERSION")
        arguments += (
            f"-DCMAKE_MODULE_PATH={ROOT}/cmake",
            "-G",
            outside.SETTINGS["CMAKE_GENERATOR"],
        )
        output = run(CMAKE, "-S", ".", "-B", "build", *arguments, cwd=self.machine, env=self.env)
        return [line.split("|")[1:] for line in output.splitlines() if "found|" in line]

    def test_a_bare_machine_has_neither(self) -> None:
        self.assertEqual(self.find(), [])

    def test_debian_packages(self) -> None:
        cudnn = self.put("cudnn", "usr/include/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu")
        nccl = self.put("nccl", "usr/include", "usr/lib/x86_64-linux-gnu")
        self.assertEqual(self.find(), [cudnn, nccl])

    def test_copies_in_the_toolkit(self) -> None:
        expected = self.put_both("cuda/include", "cuda/lib64")
        self.assertEqual(self.find(f"-DCUDAToolkit_BIN_DIR={self.machine}/cuda/bin"), expected)

    def test_an_active_conda_environment_comes_before_the_system(self) -> None:
        self.put_both("usr/include", "usr/lib")
        expected = self.put_both("my env/include", "my env/lib")
        self.env["CONDA_PREFIX"] = str(self.machine / "my env")
        self.assertEqual(self.find(), expected)

    def test_pip_wheels(self) -> None:
        expected = self.put_wheels()
        self.assertEqual(self.find(), expected)

    def test_the_system_comes_before_pip(self) -> None:
        self.put_wheels()
        expected = self.put_both("usr/include", "usr/lib")
        self.assertEqual(self.find(), expected)

    def test_a_root_comes_first_and_its_library_goes_with_its_header(self) -> None:
        self.put_both("conda/include", "conda/lib")
        self.env["CONDA_PREFIX"] = str(self.machine / "conda")
        cudnn, nccl = self.put_wheels()
        self.env["NCCL_ROOT"] = str(Path(nccl[1]).parent)
        self.assertEqual(self.find(f"-DCUDNN_ROOT={Path(cudnn[1]).parent}"), [cudnn, nccl])

    def test_a_new_root_replaces_an_earlier_choice_and_is_remembered(self) -> None:
        cudnn, nccl = self.put_both("usr/include", "usr/lib")
        self.assertEqual(self.find(), [cudnn, nccl])
        newer = self.put("cudnn", "new/include", "new/lib", "9.20.0")
        self.env["CUDNN_ROOT"] = str(self.machine / "new")
        self.assertEqual(self.find(), [newer, nccl])
        del self.env["CUDNN_ROOT"]
        self.assertEqual(self.find(), [newer, nccl])

    def test_one_that_is_too_old_is_refused_and_a_root_then_replaces_it(self) -> None:
        self.put("cudnn", "usr/include", "usr/lib", "8.9.7")
        self.put("nccl", "usr/include", "usr/lib", "2.9.9")
        self.assertEqual(self.find(), [])
        expected = self.put_both("opt/new/include", "opt/new/lib")
        roots = [f"-D{name}_ROOT={self.machine}/opt/new" for name in ("CUDNN", "NCCL")]
        self.assertEqual(self.find(*roots), expected)


if __name__ == "__main__":
    unittest.main()
