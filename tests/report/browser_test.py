"""Opens a report in Chromium, and checks what a reader sees."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

if not (shutil.which("chromedriver") and importlib.util.find_spec("selenium")):
    print("Skipped: install chromium, chromium-driver and python3-selenium.")
    sys.exit(77)

from selenium import webdriver
from selenium.webdriver.chrome.service import Service

PROGRAM = sys.argv.pop(1)
PLAN = "plan --model resnet50 --gpu h100 --stages 4 --batch 256 --compare zb-v"


class Report(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        page = Path(folder.name) / "report.html"
        subprocess.run([PROGRAM, *PLAN.split(), "--report", page], check=True, capture_output=True)
        options = webdriver.ChromeOptions()
        for flag in ("--headless", "--no-sandbox", "--window-size=1200,900"):
            options.add_argument(flag)
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # The page needs no network.
        cls.browser = webdriver.Chrome(options=options, service=Service("chromedriver"))
        cls.addClassCleanup(cls.browser.quit)
        cls.browser.get(page.as_uri())

    def find(self, selector):
        return self.browser.find_elements("css selector", selector)

    def test_zooming_stretches_the_passes_but_neither_the_text_nor_the_page(self):
        box, label = self.find("rect.b")[0], self.find("text.in")[0]
        width, height = box.rect["width"], label.rect["height"]
        self.find("label[for=zoom4]")[0].click()
        self.assertAlmostEqual(box.rect["width"] / width, 4, delta=0.3)
        self.assertEqual(label.rect["height"], height)
        self.assertLessEqual(self.browser.execute_script("return document.body.scrollWidth"), 1200)
        self.find("label[for=zoom1]")[0].click()

    def test_two_schedules_share_one_scale(self):
        titles = [title.text for title in self.find(".zoomed h3")]
        self.assertEqual([title.split()[1] for title in titles], ["1f1b,", "zb-v,"])
        steps = [float(title.split()[2]) for title in titles]
        lanes = [self.find("rect.z")[index].rect["width"] for index in (0, 4)]
        self.assertAlmostEqual(lanes[0] / lanes[1], steps[0] / steps[1], delta=0.01)

    def test_passes_and_chunks_look_different(self):
        def look(selector):
            box = self.find(selector)[0]
            return box.value_of_css_property("fill"), box.value_of_css_property("fill-opacity")

        kinds = ("rect.f", "rect.b", "rect.i:not(.later)", "rect.i.later", "rect.w:not(.later)")
        self.assertEqual(len({look(kind) for kind in kinds}), len(kinds))

    def test_the_ledgers_trivia_unfold(self):
        def page():
            return self.find("body")[0].text

        self.assertNotIn("optimizer settings", page())
        self.find("summary")[0].click()
        self.assertIn("optimizer settings", page())


if __name__ == "__main__":
    unittest.main()
