"""Millrace as a part of another project's build, with the manual's lines."""

import json
import re
import shlex
import shutil
import unittest
from pathlib import Path

import outside
from outside import CMAKE, ROOT, SETTINGS, Project, code_block, example, run

# What a parent may pass down, and the library must survive.
PARENT_FLAGS = ["-fvisibility=hidden", "-ffast-math", "-Wconversion", "-Werror"]
LISTS = """cmake_minimum_required(VERSION 3.22)
project(parent LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 14)
add_compile_options({flags})
enable_testing()
add_executable(trainer main.cpp)
{manual}
add_executable(bystander bystander.cpp)
"""
NOT_FINITE = """#include <millrace/millrace.hpp>
namespace mr = millrace;
int main() try {
  const auto data = mr::synthetic_dataset({.image_size = 4, .classes = 2});
  const auto model =
      mr::models::mlp({.image_size = 4, .classes = 2, .input = data->input_options()});
  mr::Trainer trainer(mr::plan(model), mr::open_devices("cpu:0"), mr::Sgd{.lr = 1e30});
  for (const mr::Batch& batch : mr::Loader(data)) trainer.step(batch);
  trainer.synchronize();
  return 1;
} catch (const mr::NumericError&) {
  return 0;
}
"""


def copy_sources(folder: Path) -> None:
    """As they are now: the checkout may have uncommitted changes, or be no repository at all."""
    for name in ("bench", "cmake", "docs", "include", "kernels", "src", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("build"))
    for name in ("CMakeLists.txt", "LICENSE", "README.md"):
        shutil.copy(ROOT / name, folder)


def commands(project: Project) -> dict[str, list[str]]:
    entries = json.loads((project.build_folder / "compile_commands.json").read_text())
    return {entry["file"]: shlex.split(entry["command"]) for entry in entries}


class Subproject(outside.OutsideTest):
    def parent(self, manual: str, *, nvcc: bool = False) -> Project:
        files = {
            "CMakeLists.txt": LISTS.format(flags=" ".join(PARENT_FLAGS), manual=manual),
            "main.cpp": example("minimal.cpp"),
            "bystander.cpp": "int main() {}\n",
        }
        return Project(self.scratch / "parent", files, nvcc=nvcc)

    def configure(self, project: Project, *arguments: str) -> str:
        prefixes = SETTINGS.get("CMAKE_PREFIX_PATH", "")
        return project.configure(f"-DCMAKE_PREFIX_PATH={prefixes}", *arguments)

    def assert_is_a_guest(self, project: Project, sources: Path) -> None:
        # Between the compiler and "-o OBJECT -c SOURCE".
        flags = {file: command[1:-4] for file, command in commands(project).items()}
        self.assertCountEqual(
            flags[f"{project.folder}/bystander.cpp"], [*PARENT_FLAGS, "-std=gnu++14"]
        )
        self.assertCountEqual(
            flags[f"{project.folder}/main.cpp"],
            [*PARENT_FLAGS, f"-I{sources}/include", "-std=gnu++20"],
        )
        units = "\n".join(file.removeprefix(str(self.scratch)) for file in flags)
        self.assertIn("/src/runtime/", units)
        self.assertNotRegex(units, "/(tests|bench|examples|cli)/")

        cache = outside.read_cache(project.build_folder)
        self.assertEqual(cache["CMAKE_BUILD_TYPE"], "")
        self.assertEqual([name for name in cache if re.match("CPACK|GTest|CLI11|Boost", name)], [])
        tests = run(SETTINGS["CMAKE_CTEST_COMMAND"], "--show-only", cwd=project.build_folder)
        self.assertIn("Total Tests: 0", tests)
        run(CMAKE, "--install", project.build_folder, "--prefix", self.scratch / "prefix")
        self.assertFalse((self.scratch / "prefix").exists())


class AddSubdirectory(Subproject):
    def test_it_configures_with_what_this_build_has_and_imposes_nothing(self) -> None:
        manual = code_block("docs/guide/installing.md", "cmake", "add_subdirectory")
        has_cuda = "CMAKE_CUDA_FLAGS" in SETTINGS
        if has_cuda:  # A parent may turn to CUDA after Millrace has.
            manual += "enable_language(CUDA)\nadd_library(kernels OBJECT kernels.cu)\n"
        project = self.parent(manual, nvcc=has_cuda)
        (project.folder / "kernels.cu").touch()
        copy_sources(project.folder / "millrace")
        found = r"MILLRACE_(CUDA|MPI)|CUDAToolkit_ROOT|(CUBLAS|CUDNN|NCCL)_(LIBRARY|INCLUDE_DIR)"
        options = [f"-D{name}={SETTINGS[name]}" for name in SETTINGS if re.fullmatch(found, name)]
        output = self.configure(project, *options)
        self.assertEqual("Building for the CPU only" in output, not has_cuda, output)
        self.assert_is_a_guest(project, project.folder / "millrace")
        if has_cuda:
            kernels = project.build_folder / "millrace/kernels/cuda/all_kernels.cu"
            run(*commands(project)[str(kernels)], "--dryrun", cwd=project.build_folder)


class FetchContent(Subproject):
    """The whole library is built, so without a build type: only its kernels are optimised."""

    def repository(self) -> Path:
        folder = self.scratch / "repository"
        copy_sources(folder)
        run("git", "init", "--initial-branch=main", cwd=folder)
        run("git", "add", ".", cwd=folder)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=folder)
        return folder

    def test_it_trains_two_stages_without_cuda_and_mpi(self) -> None:
        manual = code_block("docs/guide/installing.md", "cmake", "FetchContent_Declare")
        manual, urls = re.subn(r"(?<=GIT_REPOSITORY )\S+", self.repository().as_uri(), manual)
        self.assertEqual(urls, 1)
        manual += "add_executable(not_finite not_finite.cpp)\n"
        manual += "target_link_libraries(not_finite PRIVATE millrace::millrace)\n"
        project = self.parent(manual)
        (project.folder / "not_finite.cpp").write_text(NOT_FINITE)
        self.configure(project, "-DMILLRACE_CUDA=OFF", "-DMILLRACE_MPI=OFF")
        self.assert_is_a_guest(project, project.build_folder / "_deps/millrace-src")

        project.build()
        self.assert_trains_two_stages(project)
        project.start("not_finite")
        self.assertNotRegex(run("ldd", project.build_folder / "trainer"), "lib(cu[bd]|nccl|mpi)")


if __name__ == "__main__":
    unittest.main()
