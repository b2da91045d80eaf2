"""What the GPU check does when a part goes wrong, with scripts in place of the programs."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts/gpu_check"
sys.path.insert(0, str(SCRIPTS))

from runner import FAILED, SKIPPED, Part, run_part  # noqa: E402

GPU = {"name": "cuda:0", "description": "Card", "precisions": ["fp32", "bf16"], "problem": None}
CPU = {"name": "cpu:0", "description": "Chip", "threads": 1, "problem": None}


class GpuCheck(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.torch_python = ""

    def script(self, path: str, body: str) -> None:
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{body}\n")
        file.chmod(0o755)

    def millrace(self, otherwise: str, gpus: int = 1) -> None:
        hardware = {"devices": [*[GPU] * gpus, CPU], "simulated": False}
        devices = json.dumps({"version": "1", "hardware": hardware})
        self.script("bin/millrace", f"[ $1 = devices ] && echo '{devices}' && exit\n{otherwise}")

    def check(self, only: str) -> tuple[int, str]:
        environment = {
            "PATH": str(self.folder / "tools"),
            "CUDA_HOME": str(self.folder / "toolkit"),
            "MILLRACE_TORCH_PYTHON": self.torch_python,
            "PYTHONPATH": str(self.folder / "site"),
        }
        command = [sys.executable, "-B", str(SCRIPTS / "gpu_check.py"), "--programs", "."]
        result = subprocess.run(
            [*command, "--only", only],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        report = self.folder / "gpu-check.md"
        return result.returncode, report.read_text() if report.exists() else result.stderr

    def test_it_goes_on_after_a_failure_and_a_missing_program(self) -> None:
        self.millrace("echo broken >&2; exit 3")
        self.script("tests/runtime_suite_gpu", "echo '[  PASSED  ] 7 tests.'")
        status, report = self.check("^selftest|suite|racecheck")
        self.assertEqual(status, 1)
        self.assertRegex(report, r"selftest \| FAILED .* exit status 3: broken")
        self.assertRegex(report, r"backend-suite \| FAILED .* No such file")
        self.assertRegex(report, r"runtime-suite \| passed .* 7 tests passed")
        self.assertRegex(report, r"racecheck-selftest \| skipped .* neither on PATH")

    def test_no_gpu_is_a_failure(self) -> None:
        self.millrace("", gpus=0)
        status, report = self.check("")
        self.assertEqual(status, 1)
        self.assertIn("0 passed, 1 failed", report)

    def test_a_suite_that_skips_everything_fails(self) -> None:
        self.millrace("")
        self.script("tests/backend_suite_gpu", "echo '[  PASSED  ] 0 tests.'")
        self.assertRegex(self.check("backend")[1], r"FAILED .* no test ran")

    def test_a_pipeline_must_match_one_stage(self) -> None:
        self.millrace("""case "$*" in *cuda:0,*) x=2;; *) x=1;; esac; echo '{"losses":['$x']}'""")
        self.assertRegex(self.check("pipeline")[1], r"FAILED .* one stage gives the losses \[1\]")

    def test_our_step_is_reported_without_pytorch(self) -> None:
        step = {"step_times": [0.5], "device_bytes": [1], "settings": {"split_before": []}}
        self.millrace(f"echo '{json.dumps(step)}'")
        self.torch_python = str(self.folder / "no-python")
        self.assertIn("gpu-eager: 500.00 ms, not measured: no PyTorch", self.check("eager")[1])

    def test_a_sanitizers_finding_fails_its_part(self) -> None:
        self.millrace("")
        self.script("toolkit/bin/compute-sanitizer", '[ "$2" = memcheck ] || exit "$4"')
        report = self.check("check-training")[1]
        self.assertIn("memcheck-training | passed", report)
        self.assertIn("initcheck-training | FAILED", report)

    def test_a_pack_uses_pips_libraries_only_for_cuda_13(self) -> None:
        self.millrace('echo "$LD_LIBRARY_PATH"')
        for name in ("packed-libraries", "site/nvidia/cudnn/lib"):
            (self.folder / name).mkdir(parents=True)
        self.assertNotIn("site/nvidia/cudnn/lib", self.check("^selftest")[1])
        self.script("site/nvidia/cu13/lib/libcublas.so.13", "")
        self.assertRegex(self.check("^selftest")[1], "packed-libraries:.*site/nvidia/cudnn/lib")

    def test_a_wrong_pattern_is_refused(self) -> None:
        for pattern in ("nothing", "("):
            status, message = self.check(pattern)
            self.assertEqual(status, 2)
            self.assertNotIn("Traceback", message)

    def test_a_part_ends_at_its_limit_with_its_output_kept(self) -> None:
        self.script("hang", "echo $$; exec sleep 600")
        outcome = run_part(Part("hang", 2, [[str(self.folder / "hang")]]), 600)
        self.assertEqual(outcome.status, FAILED)
        self.assertIn("time limit", outcome.summary)
        self.assertRaises(ProcessLookupError, os.kill, int(outcome.log.split()[-1]), 0)

    def test_a_part_without_time_is_skipped(self) -> None:
        self.assertEqual(run_part(Part("late", 60, [["true"]]), 0).status, SKIPPED)


if __name__ == "__main__":
    unittest.main()
