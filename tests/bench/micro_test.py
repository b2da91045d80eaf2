"""Runs every microbenchmark at its tiny size, and reads the JSON."""

import json
import os
import subprocess
import unittest
from pathlib import Path
from typing import Any

PROGRAMS = Path(os.environ.get("MILLRACE_BUILD", "build")) / "bench"
RATES = {"ceiling", "kernel", "conv", "linear", "upload", "download", "peer_copy", "all_reduce"}
RATES |= {"step"}
LATENCIES = {"launch", "hand_over", "plan"}


class Microbenchmarks(unittest.TestCase):
    def run_all(self, program: str, flags: str, label: str) -> dict[str, Any]:
        """Checks what holds on every device, and returns the benchmarks by name."""
        command = [str(PROGRAMS / program), "--benchmark_format=json", *flags.split()]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        output = json.loads(result.stdout)
        self.assertEqual(output["context"]["simulated"], json.dumps(label == "simulated"))
        found = {each["name"].partition("/iterations")[0]: each for each in output["benchmarks"]}
        self.assertEqual(len(found), len(output["benchmarks"]), "two have one name")
        self.assertEqual({name.split("/")[1] for name in found}, RATES | LATENCIES)
        for name, each in found.items():
            self.assertEqual(each["label"], label, name)
            if name.split("/")[1] in RATES:
                self.assertGreater(each.get("GB/s") or each["GFLOP/s"], 0, name)
                self.assertGreater(each["% of ceiling"], 0, name)
        forward = [each for name, each in found.items() if "/conv/" in name and "/forward/" in name]
        self.assertEqual(sum(each["layers"] for each in forward), 53)  # As in torchvision's.
        return found

    def test_on_the_cpu(self) -> None:
        found = self.run_all("device_bench", "--tiny --devices=cpu:0,cpu:1", "tiny")
        add = found["cpu:0/kernel/fp32/add_relu/2x8x8x8"]
        self.assertEqual(add["bytes"], 3 * 1024 * 4)
        self.assertAlmostEqual(add["GB/s"], add["bytes"] / add["real_time"] / 1e3)
        copy = found["cpu:0/ceiling/fp32/copy"]
        self.assertAlmostEqual(add["% of ceiling"], 100 * add["GB/s"] / copy["GB/s"])

    def test_on_the_simulated_gpu(self) -> None:
        if not (PROGRAMS / "device_bench_simgpu").exists():
            self.skipTest("this build has no simulated GPU")
        found = self.run_all("device_bench_simgpu", "--devices=cuda:0,cuda:1", "simulated")
        self.assertIn("cuda:0/launch/bf16/graph", found)
        norms = [each for name, each in found.items() if "/batch_norm_" in name]
        self.assertEqual(len(norms), 13)
        for each in norms:
            for variant in ("two_launches", "one_launch", "by_spans"):
                self.assertGreater(each[f"{variant} us"], 0)


if __name__ == "__main__":
    unittest.main()
