"""Every relative link in the README and the manual leads to a file, and to a heading in it."""

import re
import tempfile
import unittest
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parents[2]


def prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them: a repeated heading gets a number."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.M)
    counts = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if re.match(r"[a-z]+:", link):
            continue
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if (
            not target.exists()
            or anchor
            and target.suffix == ".md"
            and anchor not in anchors(target)
        ):
            broken.append(link)
    return broken


class Links(unittest.TestCase):
    def test_all_resolve(self) -> None:
        pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
        broken = [f"{page.name}: {link}" for page in pages for link in broken_links(page)]
        self.assertEqual(len(broken), 0, "\n" + "\n".join(broken))

    def test_a_missing_file_and_a_missing_heading_are_noticed(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder) / "a.md"
            page.write_text(
                "# The `.deb`, twice\n## Same\n## Same\n```sh\n# Comment\n[x](code.md)\n```\n"
                "[ok](#the-deb-twice) [ok](a.md#same-1) `f[0](x)` [ok](mailto:nobody)\n"
                "[no](b.md) [`no`](#comment) ![no](a.md#same-2)\n"
            )
            self.assertEqual(broken_links(page), ["b.md", "#comment", "a.md#same-2"])


if __name__ == "__main__":
    unittest.main()
