"""From the runs of the sides to ratios, verdicts and Markdown tables."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rows import Measure, Row
from search import Trial
from sides import KERNELS, Run, Settings, Side, as_flags

# On an H100 a smaller kernel lasts under 20 microseconds, of which a launch is over a tenth.
LARGE_KERNEL_BYTES = 64 << 20
SHARES = (Measure.LINEAR, Measure.CEILING, Measure.BANDWIDTH)
LESS_IS_BETTER = (Measure.MEMORY, Measure.ADDED_MEMORY)


@dataclass
class Record:
    """All that is known of one side."""

    settings: Settings = field(default_factory=dict)
    origin: str = ""  # Of the settings.
    trials: list[Trial] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)  # One for each round.
    obstacle: str = ""
    failure: str = ""

    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.runs)

    def baseline_bytes(self) -> int:
        return int(self.runs[0].details.get("baseline_bytes", 0))


@dataclass
class Result:
    name: str
    ours: str = ""
    other: str = ""
    ratio: float | None = None
    round_ratios: Sequence[float] = ()
    target: float | None = None
    verdict: str = ""
    failed: bool = False


def samples(side: Side, runs: Sequence[Run]) -> list[float]:
    """The seconds of each step, or of each epoch."""
    if side.work.data:
        return [sum(run.seconds) for run in runs]
    return [seconds for run in runs for seconds in run.seconds]


def time_text(seconds: Sequence[float]) -> str:
    median = statistics.median(seconds)
    scale, unit = (1, "s") if median >= 1 else (1e3, "ms")
    spread = f" ({scale * min(seconds):.2f} to {scale * max(seconds):.2f})"
    return f"{scale * median:.2f} {unit}{spread * (len(seconds) > 1)}"


def bytes_text(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def difference_in_work(row: Row, ours: Run, other: Run) -> str:
    """Compares what the two programs say that they did."""

    def facts(run: Run, side: Side, share: int) -> dict[str, object]:
        settings = run.details["settings"]
        rows = settings["batch"] * side.fixed.get("ensemble", 1)
        found = {name: settings[name] for name in ("image_size", "precision", "optimizer")}
        found |= {"parameters": run.details["parameters"], "rows": rows / share}
        return found | ({"steps": len(run.seconds)} if side.work.data else {})

    assert row.other
    first = facts(ours, row.ours, 2 if row.measure == Measure.LINEAR else 1)
    second = facts(other, row.other, 1)
    return ", ".join(
        f"{name} {value} against {second[name]}"
        for name, value in first.items()
        if value != second[name]
    )


def compare_times(row: Row, ours: Record, other: Record) -> Result:
    assert row.other
    other_side = row.other

    def ratio(our_runs: Sequence[Run], other_runs: Sequence[Run]) -> float:
        theirs = statistics.median(samples(other_side, other_runs))
        return theirs / statistics.median(samples(row.ours, our_runs))

    return Result(
        row.name,
        time_text(samples(row.ours, ours.runs)),
        time_text(samples(other_side, other.runs)),
        ratio(ours.runs, other.runs),
        [ratio([a], [b]) for a, b in zip(ours.runs, other.runs, strict=False)],
    )


def compare_memory(row: Row, ours: Record, other: Record) -> Result:
    added = row.measure == Measure.ADDED_MEMORY
    first, second = (each.peak_bytes() - added * each.baseline_bytes() for each in (ours, other))
    return Result(row.name, bytes_text(first), bytes_text(second), first / max(second, 1))


def compare_with_prediction(row: Row, ours: Record) -> Result:
    predicted = [run.details["predicted_step_seconds"] for run in ours.runs]
    measured = time_text(samples(row.ours, ours.runs))
    if None in predicted:
        return Result(row.name, measured, verdict="not measured: no prediction")
    ratios = [
        seconds / statistics.median(run.seconds)
        for seconds, run in zip(predicted, ours.runs, strict=True)
    ]
    return Result(row.name, measured, time_text(predicted), statistics.median(ratios), ratios)


def compare_with_copy(row: Row, ours: Record) -> Result:
    kernels = ours.runs[0].details["benchmarks"]
    large = [kernel for kernel in kernels if kernel["bytes"] >= LARGE_KERNEL_BYTES] or kernels
    slowest = min(large, key=lambda kernel: kernel["% of ceiling"])
    median = statistics.median(kernel["GB/s"] for kernel in large)
    name = slowest["name"].partition("/kernel/")[2].partition("/iterations")[0]
    share = slowest["% of ceiling"] / 100
    text = f"{slowest['GB/s']:.0f} GB/s in `{name}`; the median of {len(large)} is {median:.0f}"
    return Result(row.name, text, f"{slowest['GB/s'] / share:.0f} GB/s", share)


def compare(row: Row, records: Sequence[Record]) -> Result:
    if row.measure == Measure.CEILING:
        return compare_with_prediction(row, records[0])
    if row.measure == Measure.BANDWIDTH:
        return compare_with_copy(row, records[0])
    ours, other = records
    if difference := difference_in_work(row, ours.runs[0], other.runs[0]):
        return Result(row.name, verdict=f"FAILED: the work differs: {difference}", failed=True)
    return (compare_memory if row.measure in LESS_IS_BETTER else compare_times)(row, ours, other)


def judge(row: Row, records: Mapping[str, Record], rehearsal: bool) -> Result:
    own = [records[side.name] for side in row.sides()]
    if any(record.failure for record in own):
        result = Result(row.name, verdict="FAILED", failed=True)
    elif not all(record.runs for record in own):
        reason = next((record.obstacle for record in own if record.obstacle), "interrupted")
        result = Result(row.name, verdict=f"not measured: {reason}")
        if own[0].runs and row.measure not in LESS_IS_BETTER:
            result.ours = time_text(samples(row.ours, own[0].runs))
    else:
        result = compare(row, own)
    result.target = row.target
    if result.ratio is not None and rehearsal:
        result.verdict = "rehearsed"
    elif result.ratio is not None and row.measure in SHARES and result.ratio > 1:
        result.verdict = "**suspect**: above its ceiling"
    elif result.ratio is not None and row.target is not None:
        less = row.measure in LESS_IS_BETTER
        met = result.ratio <= row.target if less else result.ratio >= row.target
        result.verdict = "met" if met else "**missed**"
    return result


def markdown(heading: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    text = [f"| {' | '.join(cells)} |" for cells in (heading, *lines)]
    return "\n".join([text[0], "|---" * len(heading) + "|", *text[1:]])


def ratio_table(rows: Sequence[Row], results: Mapping[str, Result]) -> str:
    def cells(row: Row, result: Result) -> list[str]:
        scale, digits, unit = (100, 1, "%") if row.measure in SHARES else (1, 2, "×")
        ratio = "" if result.ratio is None else f"{scale * result.ratio:.{digits}f}{unit}"
        if len(result.round_ratios) > 1:
            low, high = (scale * pick(result.round_ratios) for pick in (min, max))
            ratio += f" ({low:.{digits}f} to {high:.{digits}f})"
        bound = "at most " if row.measure in LESS_IS_BETTER else ""
        target = "" if row.target is None else f"{bound}{scale * row.target:g}{unit}"
        return [row.title, result.ours, result.other, ratio, target, result.verdict]

    heading = ["Work", "Millrace", "Against", "Ratio", "Target", "Result"]
    return markdown(heading, [cells(row, results[row.name]) for row in rows])


def side_table(sides: Sequence[Side], records: Mapping[str, Record]) -> str:
    lines = []
    for side in sides:
        record = records[side.name]
        if record.runs and side.program != KERNELS:
            flags = " ".join(as_flags(record.settings))
            baseline = bytes_text(record.baseline_bytes()) if record.baseline_bytes() else ""
            peak = bytes_text(record.peak_bytes())
            lines.append([side.name, f"`{flags}`" if flags else "", record.origin, peak, baseline])
    heading = ["Side", "Settings", "From", "Peak memory", "Before the model"]
    return markdown(heading, lines) if lines else ""
