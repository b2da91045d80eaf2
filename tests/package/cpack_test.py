"""The .deb and the tarball, unpacked: nothing is installed on this machine."""

import json
import re
import shlex
import shutil
import unittest
from pathlib import Path

import outside
from outside import BUILD, ROOT, SETTINGS, run

VERSION = SETTINGS["CMAKE_PROJECT_VERSION"]


def pack(generator: str, folder: Path, pattern: str) -> Path:
    with outside.manifest_kept():
        cpack = SETTINGS["CMAKE_CPACK_COMMAND"]
        run(cpack, "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder)
    (package,) = folder.glob(pattern)
    return package


def demo_flags() -> list[str]:
    """Those that `./run demo` gives to `millrace train`."""
    (flags,) = re.findall(r'/millrace" train (.*?)--save', (ROOT / "run").read_text(), re.S)
    return shlex.split(
        flags.replace("\\\n", "").replace("$FASHION_MNIST", str(outside.FASHION_MNIST))
    )


class Contents(outside.OutsideTest):
    def assert_complete(self, prefix: Path) -> None:
        for pattern in (
            "include/millrace/millrace.hpp",
            "lib*/**/libmillrace.so",
            "lib*/**/cmake/millrace/millraceConfig.cmake",
            "share/doc/millrace/LICENSE",
            "share/doc/millrace/docs/examples/minimal.cpp",
        ):
            self.assertTrue(any(file.is_file() for file in prefix.glob(pattern)), pattern)
        self.assertEqual([file.name for file in (prefix / "bin").iterdir()], ["millrace"])
        self.assertIn(VERSION, run(prefix / "bin/millrace", "--version"))


class Tarball(Contents):
    def test_it_unpacks_into_one_folder_that_works(self) -> None:
        tarball = pack("TGZ", self.scratch, f"millrace-{VERSION}-linux-*.tar.gz")
        folder = self.scratch / "unpacked"
        folder.mkdir()
        run("tar", "-xzf", tarball, "-C", folder)
        (prefix,) = folder.iterdir()
        self.assert_complete(prefix)


@unittest.skipUnless(shutil.which("dpkg-shlibdeps"), "it needs the package dpkg-dev")
class Deb(Contents):
    deb: Path

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.deb = pack("DEB", cls.scratch, f"millrace_{VERSION}_*.deb")
        run("dpkg-deb", "--extract", cls.deb, cls.scratch / "root")

    def test_it_is_complete(self) -> None:
        self.assert_complete(self.scratch / "root/usr")

    def test_it_names_the_libraries_that_it_loads(self) -> None:
        depends = run("dpkg-deb", "--field", self.deb, "Depends")
        for name in ("libc6", "libstdc++", "libopenblas", "libjpeg", "magick", "zlib"):
            self.assertIn(name, depends)
        wanted = run("dpkg-deb", "--field", self.deb, "Depends", "Recommends")
        loaded = run(SETTINGS["CMAKE_READELF"], "--dynamic", self.scratch / "root/usr/bin/millrace")
        for name in ("libcublas", "libcudnn", "libnccl"):  # cuBLAS is loaded at its first use.
            self.assertEqual(name in wanted, "libcudnn" in loaded, name)

    @outside.needs_fashion_mnist
    def test_its_program_runs_the_demo(self) -> None:
        program = self.scratch / "root/usr/bin/millrace"
        weights = self.scratch / "cnn.safetensors"
        output = run(program, "train", *demo_flags(), "--steps", "40", "--save", weights, "--json")
        result = json.loads(output)
        self.assertEqual((result["settings"]["stages"], len(result["losses"])), (2, 40))
        self.assertEqual(result["eval"]["total"], 10000)
        self.assertGreater(result["eval"]["accuracy"], 0.7)
        self.assertTrue(weights.is_file())


if __name__ == "__main__":
    unittest.main()
