"""Includes run one way between the folders, and the public API stands alone."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# A folder may include those before it.
LAYERS = (
    "support",
    "core",
    "kernels",
    "backend",
    "data",
    "nn",
    "onnx",
    "plan",
    "runtime",
    "train",
    "measure",
    "check",
    "report",
    "cli",
)


def includes(folder: Path) -> list[tuple[str, str]]:
    """Pairs of a file and a header that it includes, with the header's quotes or brackets."""
    return [
        (str(file.relative_to(ROOT)), header)
        for file in sorted(folder.rglob("*"))
        if file.suffix in {".cpp", ".hpp", ".cu", ".cuh", ".h"}
        for header in re.findall(r'^\s*#\s*include\s*([<"].*?[>"])', file.read_text(), re.M)
    ]


def may_include(layer: str, header: str) -> bool:
    folder = header[1:].split("/")[0]
    if folder not in LAYERS:
        return header.startswith("<")  # A relative path would hide the folder.
    if layer == "cli":  # The program can do only what an embedding program can.
        return folder in {"cli", "support"}
    if layer == "plan" and folder == "backend":  # Planning touches no device.
        return False
    return LAYERS.index(folder) <= LAYERS.index(layer)


def may_be_public(header: str) -> bool:
    """Public headers include each other and the standard library; the optional one, DLPack."""
    return re.fullmatch(r"<(millrace/\w+\.hpp|\w+|dlpack/dlpack\.h)>", header) is not None


class Includes(unittest.TestCase):
    maxDiff = None

    def test_each_folder_includes_only_those_before_it(self) -> None:
        folders = [path for path in (ROOT / "src").iterdir() if path.is_dir()] + [ROOT / "kernels"]
        self.assertCountEqual([folder.name for folder in folders], LAYERS)
        wrong = [
            (file, header)
            for folder in folders
            for file, header in includes(folder)
            if not may_include(folder.name, header)
        ]
        self.assertEqual(wrong, [])

    def test_public_headers_include_no_private_or_vendor_header(self) -> None:
        found = includes(ROOT / "include")
        self.assertTrue(found)
        self.assertEqual([pair for pair in found if not may_be_public(pair[1])], [])

    def test_the_rules_catch_each_kind_of_fault(self) -> None:
        self.assertTrue(may_include("plan", '"nn/network.hpp"'))
        self.assertFalse(may_include("nn", '"plan/program.hpp"'))
        self.assertFalse(may_include("nn", "<plan/program.hpp>"))
        self.assertFalse(may_include("nn", '"../plan/program.hpp"'))
        self.assertFalse(may_include("plan", '"backend/cpu/device.hpp"'))
        self.assertFalse(may_include("cli", '"core/device.hpp"'))
        self.assertFalse(may_be_public('"support/text.hpp"'))
        self.assertFalse(may_be_public("<cuda_runtime.h>"))


if __name__ == "__main__":
    unittest.main()
