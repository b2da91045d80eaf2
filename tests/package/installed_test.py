"""The installed package, after it was moved, as the manual tells a project to use it."""

import re
import shutil
import unittest
from pathlib import Path

import outside
from outside import BUILD, CMAKE, ROOT, SETTINGS, Project, code_block, example, run

WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def as_program(snippet: str) -> str:
    """Puts a snippet's statements into main, and adds nothing else."""
    if "int main(" in snippet:
        return snippet
    head, body = snippet.split("namespace mr = millrace;")
    return f"{head}namespace mr = millrace;\nint main() {{{body}}}\n"


class Installed(outside.OutsideTest):
    prefix: Path

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        with outside.manifest_kept():
            run(CMAKE, "--install", BUILD, "--prefix", cls.scratch / "first")
        cls.prefix = (cls.scratch / "first").rename(cls.scratch / "moved prefix")

    def configure(self, project: Project, *arguments: str, status: int = 0) -> str:
        return project.configure(
            f"-DCMAKE_PREFIX_PATH={self.prefix}",
            f"-DCMAKE_CXX_FLAGS={SETTINGS['CMAKE_CXX_FLAGS']} {' '.join(WARNINGS)}",
            "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON",  # Else the headers' warnings are hidden.
            *arguments,
            status=status,
        )

    def build(self, name: str, source: str) -> Project:
        lists = code_block("docs/guide/getting-started.md", "cmake", "find_package")
        project = Project(self.scratch / name, {"CMakeLists.txt": lists, "main.cpp": source})
        self.configure(project)
        project.build()
        return project


class FindPackage(Installed):
    def test_a_project_without_nvcc_trains_two_stages(self) -> None:
        project = self.build("minimal", example("minimal.cpp"))
        self.assert_trains_two_stages(project)
        cache = outside.read_cache(project.build_folder)
        self.assertEqual([name for name in cache if re.search("CUD|NCCL|MPI_|fmt", name)], [])
        self.assertIn(str(self.prefix), run("ldd", project.build_folder / "trainer"))

    @outside.needs_fashion_mnist
    def test_the_readme_example_learns(self) -> None:
        project = self.build("readme", as_program(code_block("README.md", "cpp")))
        losses = re.findall(r"\d+\.\d+", project.start("trainer"))
        self.assertLess(float(losses[-1]), 0.6)  # Guessing among ten classes gives 2.3.
        self.assertEqual(len(list(project.folder.glob("*.safetensors"))), 1)

    def test_the_program_runs(self) -> None:
        version = run(self.prefix / "bin/millrace", "--version")
        self.assertIn(SETTINGS["CMAKE_PROJECT_VERSION"], version)

    def test_nothing_leads_back_to_the_checkout(self) -> None:
        texts = [file.read_text() for file in self.prefix.rglob("*.cmake")]
        self.assertTrue(texts)
        for binary in (self.prefix / "bin/millrace", *self.prefix.rglob("libmillrace.so")):
            texts.append(run(SETTINGS["CMAKE_READELF"], "--dynamic", binary))
        for text in texts:
            for folder in (ROOT / "include", ROOT / "cmake", BUILD, "/first", "/stubs"):
                self.assertNotIn(str(folder), text)

    def test_the_library_exports_only_the_public_api(self) -> None:
        library = next(self.prefix.rglob("libmillrace.so"))
        symbols = run(SETTINGS["CMAKE_NM"], "--dynamic", "--defined-only", "--demangle", library)
        self.assertIn("millrace::Trainer::step", symbols)
        self.assertEqual([line for line in symbols.splitlines() if "millrace::" not in line], [])
        # A public constructor may take an internal type, but no name starts with one.
        inner = re.findall(
            r"^\w+ \w (?:[a-z ]+ for )?millrace::([a-z_]+|\w+::Impl)::", symbols, re.M
        )
        self.assertEqual(set(inner), {"models"})

    def test_a_later_version_and_an_unknown_component_are_refused(self) -> None:
        head = "cmake_minimum_required(VERSION 3.22)\nproject(asker CXX)\n"
        for request, refusal in (("99", "version"), ("COMPONENTS HIP", "built without HIP")):
            lists = f"{head}find_package(millrace {request} REQUIRED)\n"
            project = Project(self.scratch / "asker", {"CMakeLists.txt": lists})
            self.assertIn(refusal, self.configure(project, status=1))


class Headers(Installed):
    def test_each_compiles_alone(self) -> None:
        names = sorted(header.name for header in (ROOT / "include/millrace").iterdir())
        self.assertIn("millrace.hpp", names)
        command = [outside.COMPILER, "-std=c++20", "-fsyntax-only", f"-I{self.prefix}/include"]
        command += [*WARNINGS, "-Wpedantic", "-Wshadow", "-Wconversion"]
        for name in names:
            with self.subTest(name):
                source = self.scratch / "alone.cpp"
                source.write_text(f"#include <millrace/{name}>\n" * 2)
                run(*command, source)


class Examples(Installed):
    def test_the_programs_in_the_manual_learn(self) -> None:
        for page in ("getting-started", "from-pytorch"):
            with self.subTest(page):
                project = self.build(page, as_program(code_block(f"docs/guide/{page}.md", "cpp")))
                losses = re.findall(r"loss (\S+)", project.start("trainer"))
                self.assertLess(float(losses[-1]), float(losses[0]) / 10)

    def test_the_training_example_is_short_and_resumes(self) -> None:
        self.assertLess(len(example("train.cpp").splitlines()), 60)
        project = self.build("train", example("train.cpp"))
        self.assertIn("saved step 20 to run.ckpt", project.start("trainer"))
        self.assertIn("resuming run.ckpt after step 20", project.start("trainer"))

    def test_the_installed_example_with_kernels_builds_and_runs(self) -> None:
        if "CMAKE_CUDA_FLAGS" not in SETTINGS:
            self.skipTest("this build has no CUDA")
        folder = self.scratch / "examples"
        installed = self.prefix / "share/doc/millrace/docs/examples"
        shutil.copytree(installed, folder, ignore=shutil.ignore_patterns("*.cpp"))
        project = Project(folder, {}, nvcc=True)
        self.configure(project, f"-DCMAKE_CUDA_COMPILER={SETTINGS['CUDAToolkit_NVCC_EXECUTABLE']}")
        project.build()
        self.assertIn("loss", project.start("custom_layer"))


if __name__ == "__main__":
    unittest.main()
