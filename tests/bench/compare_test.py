"""`./run bench`: its arithmetic on invented runs, and rehearsals with the real programs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[2] / "bench/compare"
sys.path.insert(0, str(SCRIPTS))

from remembered import Remembered  # noqa: E402
from results import Record, Result, judge, ratio_table  # noqa: E402
from rows import FASHION_MNIST, all_rows, axis  # noqa: E402
from search import Trial, merged, search  # noqa: E402
from sides import MILLRACE, Failure, Machine, Run, Settings, Side, Work, run_side  # noqa: E402

BUILD = Path(os.environ.get("MILLRACE_BUILD", "build"))
ROWS = {row.name: row for row in all_rows(False, None, "folder", "bf16")}
MIB = 1 << 20


def invented(*rounds: list[float], batch: int = 32, peak: int = 0, **details: Any) -> Record:
    settings = {"batch": batch, "image_size": [8, 8], "precision": "fp32", "optimizer": "adam"}
    details = {"settings": settings, "parameters": 7, **details}
    return Record(runs=[Run("", seconds, peak, details) for seconds in rounds])


def judged(name: str, *records: Record, rehearsal: bool = False) -> Result:
    names = [side.name for side in ROWS[name].sides()]
    return judge(ROWS[name], dict(zip(names, records, strict=True)), rehearsal)


def line(name: str, *records: Record) -> str:
    """The row's cells after its title."""
    table = ratio_table([ROWS[name]], {name: judged(name, *records)})
    return table.splitlines()[-1].split(" | ", 1)[1].removesuffix(" |")


class Tables(unittest.TestCase):
    def test_speed_is_the_ratio_of_the_medians_with_each_rounds_beside_it(self) -> None:
        self.assertEqual(
            line("one-core", invented([2, 2], [2, 6]), invented([3, 3], [3, 5])),
            "2.00 s (2.00 to 6.00) | 3.00 s (3.00 to 5.00) | 1.50× (1.00 to 1.50) | 1.5× | met",
        )

    def test_a_ratio_that_only_rounds_to_the_target_misses_it(self) -> None:
        self.assertIn(
            "1.50× | 1.5× | **missed**", line("one-core", invented([1]), invented([1.499]))
        )

    def test_an_epoch_is_the_sum_of_its_steps(self) -> None:
        self.assertEqual(judged("epoch", invented([1, 1, 2]), invented([1, 1, 8])).ratio, 2.5)

    def test_less_memory_is_better(self) -> None:
        ours = invented([1], peak=700 * MIB, baseline_bytes=100 * MIB)
        other = invented([1], peak=1000 * MIB, baseline_bytes=500 * MIB)
        self.assertEqual(
            line("memory", ours, other), "700 MiB | 1,000 MiB | 0.70× | at most 0.75× | met"
        )
        self.assertEqual(judged("memory", other, ours).verdict, "**missed**")
        self.assertEqual(judged("memory-added", ours, other).ratio, 1.2)

    def test_linear_scaling_needs_twice_the_rows(self) -> None:
        alone = invented([1], batch=256)
        self.assertIn("80.0% | 99%", line("gpu-replicas", invented([1.25], batch=512), alone))
        self.assertTrue(judged("gpu-replicas", alone, alone).failed)

    def test_the_ceiling_is_the_prediction(self) -> None:
        self.assertIn(
            "96.0% | 95% | met", line("gpu-stages", invented([1], predicted_step_seconds=0.96))
        )

    def test_a_row_above_its_ceiling_is_suspect(self) -> None:
        result = judged("gpu-stages", invented([1], predicted_step_seconds=1.01))
        self.assertEqual(result.verdict, "**suspect**: above its ceiling")

    def test_bandwidth_is_that_of_the_slowest_large_kernel(self) -> None:
        kernels = [
            {
                "name": f"cuda:0/kernel/{name}",
                "bytes": size,
                "GB/s": rate,
                "% of ceiling": rate / 10,
            }
            for name, size, rate in (("a", 1, 10), ("b", 99 * MIB, 900), ("c", 99 * MIB, 800))
        ]
        self.assertRegex(
            line("gpu-kernels", invented([], benchmarks=kernels)),
            r"800 GB/s in `c`.* 1000 GB/s \| 80.0% .*missed",
        )

    def test_sides_that_did_other_work_give_no_ratio(self) -> None:
        for name, other, cause in (
            ("one-core", invented([1], parameters=8), "parameters 7 against 8"),
            ("replicas", invented([1], batch=64), "rows 32.0 against 64.0"),
            ("epoch", invented([1, 1]), "steps 1 against 2"),
        ):
            result = judged(name, invented([1]), other)
            self.assertEqual((result.failed, result.ratio), (True, None))
            self.assertIn(cause, result.verdict)

    def test_a_rehearsal_meets_no_target(self) -> None:
        result = judged("one-core", invented([1]), invented([9]), rehearsal=True)
        self.assertEqual(result.verdict, "rehearsed")


class Searching(unittest.TestCase):
    SIDE = Side("s", MILLRACE, Work("cnn", 8, 8, 1, 1), axes=[axis("a", 1, 2, 3), axis("b", 1, 2)])

    def test_it_finds_the_fastest_passes_over_failures_and_keeps_the_cut(self) -> None:
        times = {(1, 1): 5.0, (2, 1): 3.0, (2, 2): 4.0}

        def attempt(settings: Settings) -> Run:
            key = int(settings["a"]), int(settings["b"])
            if key not in times:
                raise Failure("refused")
            return Run("", [times[key]], details={"settings": {"split_before": [f"at{key[0]}"]}})

        trials: list[Trial] = []
        best = search(self.SIDE, attempt, trials)
        self.assertEqual(best, {"a": 2, "b": 1, "split-before": "at2"})
        self.assertEqual([trial.seconds for trial in trials], [5, 3, None, 4])

    def test_an_earlier_axis_is_tried_again_once_a_later_one_has_changed(self) -> None:
        times = {(1, 1): 5.0, (2, 1): 6.0, (3, 1): 7.0, (1, 2): 4.0, (2, 2): 4.5, (3, 2): 3.0}

        def attempt(settings: Settings) -> Run:
            seconds = times.pop((int(settings["a"]), int(settings["b"])))
            return Run("", [seconds], details={"settings": {"split_before": []}})

        self.assertEqual(search(self.SIDE, attempt, []), {"a": 3, "b": 2})

    def test_micro_batches_are_followed_downhill_and_no_further(self) -> None:
        side = replace(self.SIDE, axes=[axis("micro-batches", 4, 8, 16, 2)])

        def tried(fastest: int) -> list[object]:
            def attempt(settings: Settings) -> Run:
                seconds = 1 + abs(int(settings["micro-batches"]) - fastest)
                return Run("", [seconds], details={"settings": {"split_before": []}})

            trials: list[Trial] = []
            self.assertEqual(search(side, attempt, trials), {"micro-batches": fastest})
            return [trial.settings["micro-batches"] for trial in trials]

        self.assertEqual(tried(2), [4, 8, 2])
        self.assertEqual(tried(16), [4, 8, 16])

    def test_settings_are_kept_for_the_same_work_hardware_and_pytorch(self) -> None:
        side = ROWS["stages"].sides()[1]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "settings.json"
            Remembered(path, ["chip"], "2.13").put(side, {"a": 1})
            later = Remembered(path, ["chip"], "2.13")
            self.assertEqual(later.get(replace(side, work=replace(side.work, steps=9))), {"a": 1})
            self.assertIsNone(later.get(replace(side, work=replace(side.work, batch=9))))
            self.assertIsNone(later.get(replace(side, axes=side.axes[1:])))
            self.assertIsNone(Remembered(path, ["other"], "2.13").get(side))
            self.assertIsNone(Remembered(path, ["chip"], "2.14").get(side))

    def test_it_fails_if_nothing_runs(self) -> None:
        def attempt(_: Settings) -> Run:
            raise Failure("refused")

        self.assertRaisesRegex(Failure, "refused", search, self.SIDE, attempt, [])


class Rehearsal(unittest.TestCase):
    python = "/no/such/python"

    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.output = Path(scratch.name) / "bench.json"
        self.settings = Path(scratch.name) / "settings.json"

    def invocation(self, flags: str) -> tuple[list[str], dict[str, str]]:
        command = [sys.executable, "-B", str(SCRIPTS / "compare.py"), "--programs", str(BUILD)]
        command += ["--output", str(self.output), "--settings", str(self.settings), "--rounds", "1"]
        return command + flags.split(), {**os.environ, "MILLRACE_TORCH_PYTHON": self.python}

    def bench(self, flags: str, status: int = 0) -> str:
        command, environment = self.invocation(flags)
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        self.assertEqual(result.returncode, status, result.stderr + result.stdout)
        self.assertNotIn("Traceback", result.stderr)
        self.assertNotIn("passed over", result.stderr)
        return result.stderr + result.stdout

    def verdicts(self) -> dict[str, str]:
        return {row["name"]: row["verdict"] for row in json.loads(self.output.read_text())["rows"]}

    def require_two_cores(self) -> None:
        if "needs 2 cores" in self.output.read_text():
            self.skipTest("the rest needs two cores")

    def require_simulated_gpu(self) -> None:
        if not (BUILD / "bin/millrace-simgpu").exists():
            self.skipTest("this build has no simulated GPU")


class OurSide(Rehearsal):
    def test_every_cpu_row_runs(self) -> None:
        text = self.bench("--tiny --rows (?!gpu).* --no-search")
        self.assertIn("Nothing here is a measurement", text)
        verdicts = self.verdicts()
        self.assertRegex(verdicts["one-core"], "not measured: no PyTorch")
        self.require_two_cores()
        for name in ("zero-bubble", "1f1b", "linear-replicas", "linear-ensemble"):
            self.assertEqual(verdicts[name], "rehearsed")

    def test_the_gpu_rows_run_on_the_simulated_gpu(self) -> None:
        self.require_simulated_gpu()
        text = self.bench("--simulated --rows gpu-(kernels|stages|replicas) --no-search")
        self.assertIn("On simulated GPUs", text)
        self.assertEqual(set(self.verdicts().values()), {"rehearsed"})

    def test_a_wrong_request_is_refused(self) -> None:
        self.assertIn("they are one-core,", self.bench("--rows one", 2))
        self.bench("--rows (", 2)
        self.bench("--rounds 0", 2)
        self.bench("--output /no/such/folder/bench.json", 2)
        self.settings.write_text("[]")
        self.assertIn("remove it", self.bench("--tiny", 2))


class SeveralRuns(Rehearsal):
    def test_rounds_alternate_and_settings_are_reused(self) -> None:
        self.bench("--tiny --rows stages")
        self.require_two_cores()
        first = json.loads(self.output.read_text())["sides"]["millrace-stages"]["settings"]
        text = self.bench("--tiny --rows stages|one-core --rounds 2 --search-again pytorch")
        self.assertNotIn("search millrace", text)
        self.assertIn(f"--split-before {first['split-before']}", text)
        order = [each.split()[2] for each in text.splitlines() if each.startswith("round")]
        self.assertEqual(
            order, [f"millrace-{x}:" for x in ("one-core", "stages", "stages", "one-core")]
        )
        again = self.bench("--tiny --rows stages --search-again millrace --search-only")
        self.assertIn("search millrace-stages", again)
        self.assertNotIn("round 1", again)

    def test_a_side_that_fails_fails_its_row_alone(self) -> None:
        self.bench("--tiny --rows 1f1b")
        self.require_two_cores()
        self.bench("--tiny --rows epoch|1f1b --no-search --data /no/such/folder", 1)
        self.assertEqual(self.verdicts(), {"epoch": "FAILED", "1f1b": "rehearsed"})

    def test_a_signal_leaves_what_was_measured(self) -> None:
        command, environment = self.invocation("--tiny --rows one-core --rounds 1000")
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe) as process:
            assert process.stderr
            self.assertIn(b"round 1", process.stderr.readline())
            process.terminate()
            tables, _ = process.communicate()
        self.assertEqual(process.returncode, 128 + signal.SIGTERM)
        self.assertRegex(tables.decode(), r"One core \| [\d.]+ m?s")


class BothSides(Rehearsal):
    python = sys.executable

    def test_every_cpu_row_runs(self) -> None:
        self.bench("--tiny --no-search --rows one-core|stages|replicas|epoch.*|memory.*")
        self.require_two_cores()
        self.assertEqual(set(self.verdicts().values()), {"rehearsed"})

    def test_pytorch_runs_with_every_other_choice_and_trains_the_whole_model(self) -> None:
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            self.skipTest("this needs two cores")
        machine = Machine([], [], self.python, cores)
        rows = {row.name: row for row in all_rows(True, 1, FASHION_MNIST, "fp32")}
        # Two convolutions with batch norm and two linear layers, on 8x8x3 and on 28x28x1.
        for name, parameters in (("stages", 22_938), ("replicas", 22_938), ("epoch", 206_970)):
            side = rows[name].sides()[1]
            for turn in range(1, max(map(len, side.axes[1:]))):
                settings = merged(side, [each[turn % len(each)] for each in side.axes])
                with self.subTest(settings=settings):
                    run = run_side(machine, side, settings)
                    self.assertEqual(run.details["parameters"], parameters)

    def test_the_gpu_rows_run_with_pytorch_on_the_cpu(self) -> None:
        self.require_simulated_gpu()
        self.bench("--simulated --rows gpu-(eager|compiled|small)")
        self.assertEqual(set(self.verdicts().values()), {"rehearsed"})


if __name__ == "__main__":
    unittest.main()
