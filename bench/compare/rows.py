"""The comparisons: what each side does, what it may try, and the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from sides import IMPORTED, KERNELS, MILLRACE, PYTORCH, Settings, Side, Work, allocators

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
EPOCH_STEPS = 60_000 // 128
UNPREDICTED: Settings = {"no-predict": True}
PINNED: Settings = {"threads": 1, "pin-threads": True}


class Measure(Enum):
    SPEED = auto()  # The other side's time over ours.
    LINEAR = auto()  # The same, where ours has twice the devices and twice the work.
    MEMORY = auto()  # Our peak over the other side's.
    ADDED_MEMORY = auto()  # The same, each less its baseline.
    CEILING = auto()  # The predicted time over the measured one.
    BANDWIDTH = auto()  # The slowest large kernel's share of the copy bandwidth.


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    ours: Side
    other: Side | None
    target: float | None
    measure: Measure = Measure.SPEED
    optional: bool = False

    def sides(self) -> list[Side]:
        return [self.ours, self.other] if self.other else [self.ours]


def axis(flag: str, *values: str | int | bool) -> Sequence[Settings]:
    return [{flag: value} for value in values]


def ours(name: str, work: Work, cores: int, fixed: Settings, *axes: Sequence[Settings]) -> Side:
    return Side(f"millrace-{name}", MILLRACE, work, cores, fixed={**PINNED, **fixed}, axes=axes)


def theirs(name: str, work: Work, cores: int, fixed: Settings, *axes: Sequence[Settings]) -> Side:
    allocator = axis("allocator", *allocators())
    return Side(f"pytorch-{name}", PYTORCH, work, cores, fixed=fixed, axes=[allocator, *axes])


def one_core(work: Work) -> Side:
    return ours("one-core", work, 1, UNPREDICTED)


def speed_rows(work: Work) -> list[Row]:
    sharded = axis("shard-optimizer", True, False)
    our_stages = ours(
        "stages",
        work,
        2,
        {"stages": 2},
        axis("micro-batches", 8, 4, 2, 16),
        axis("schedule", "zb-h1", "1f1b", "zb-v"),
        axis("no-predict", False, True),  # The planner's cut, or the one that counts arithmetic.
    )
    their_stages = theirs(
        "stages",
        work,
        2,
        {"stages": 2},
        axis("micro-batches", 4, 8, 16, 2),
        axis("schedule", "1f1b", "interleaved", "zb-h1", "zb-v"),
    )

    def fixed_stages(name: str, processes: Settings) -> Side:
        fixed: Settings = {**UNPREDICTED, "stages": 2, "micro-batches": 8, "schedule": "zb-h1"}
        return ours(name, work, 2, {**fixed, **processes})

    apart = replace(
        our_stages, name="millrace-stages-apart", fixed={**our_stages.fixed, "processes": 2}
    )
    # DDP rebuilds its buckets in the second step.
    settled = replace(work, warmup=work.warmup + 1)
    return [
        Row("one-core", "One core", one_core(work), theirs("one-core", work, 1, {}), 1.5),
        Row("stages", "Two stages, each side's best settings", our_stages, their_stages, 1.25),
        Row("stages-apart", "The same with our stages in two processes", apart, their_stages, 1.6),
        Row(
            "stages-apart-cost",
            "Two stages in two processes against our two in one, `zb-h1`, 8 micro-batches",
            fixed_stages("zb-h1-apart", {"processes": 2}),
            fixed_stages("zb-h1-together", {}),
            0.97,
        ),
        Row(
            "replicas",
            "Two replicas in two processes",
            ours("replicas", work, 2, {**UNPREDICTED, "processes": 2}, sharded),
            theirs("replicas", settled, 2, {"replicas": 2}, sharded[::-1]),
            1.15,
        ),
        Row(
            "zero-bubble",
            "Two stages with `zb-h1` and the planner's cut against our one device, 8 micro-batches",
            ours("zb-h1", work, 2, {"stages": 2, "micro-batches": 8, "schedule": "zb-h1"}),
            ours("one-core-in-parts", work, 1, {**UNPREDICTED, "micro-batches": 8}),
            1.8,
        ),
    ]


def imported_rows(work: Work) -> list[Row]:
    return [
        Row(
            model,
            f"One core, `{model}` from an ONNX file",
            ours(model, replace(work, model=model), 1, UNPREDICTED),
            theirs(model, replace(work, model=model), 1, {}),
            1,
        )
        for model in IMPORTED
    ]


def epoch_rows(work: Work) -> list[Row]:
    # Each keeps four parts of 32 rows, which batch norm sees one at a time.
    layouts: list[Settings] = [
        {"replicas": 2, "micro-batches": 2},
        {"threads": 2, "micro-batches": 4},
        {"stages": 2, "micro-batches": 4},
    ]
    ours_alone: list[Settings] = [
        {"replicas": 2, "micro-batches": 2, "shard-optimizer": True},
        {"stages": 2, "micro-batches": 4, "schedule": "zb-h1"},
    ]
    best = ours("epoch", work, 2, {}, layouts + ours_alone)
    return [
        Row(
            "epoch",
            "An epoch of the demo's CNN on two cores, batch 128 in 4 parts",
            best,
            theirs("epoch", work, 2, {}, layouts),
            2,
        ),
        Row(
            "epoch-unsplit",
            "The same against PyTorch's unsplit batch, whose batch norm sees 128 rows",
            best,
            theirs("epoch-unsplit", work, 2, {"threads": 2}),
            None,
        ),
    ]


def memory_rows(work: Work) -> list[Row]:
    # The allocators that make PyTorch fast would count against it here.
    frugal = Side("pytorch-memory", PYTORCH, replace(work, steps=1), cores=1, once=True)
    return [
        Row("memory", "Peak memory, one core", one_core(work), frugal, 0.75, Measure.MEMORY),
        Row(
            "memory-added",
            "The same, less each side's memory before the model exists",
            one_core(work),
            frugal,
            None,
            Measure.ADDED_MEMORY,
        ),
    ]


def scaling_rows(work: Work) -> list[Row]:
    def row(name: str, title: str, side_work: Work, fixed: Settings, target: float) -> Row:
        side = ours(name, side_work, 2, {**UNPREDICTED, **fixed})
        return Row(name, title, side, one_core(work), target, Measure.LINEAR, optional=True)

    double = replace(work, batch=2 * work.batch)
    replicas: Settings = {"shard-optimizer": True, "replicas": 2}
    processes: Settings = {"shard-optimizer": True, "processes": 2}
    plain = ours("1f1b", work, 2, {**UNPREDICTED, "stages": 2, "micro-batches": 8})
    parts = ours("one-core-in-parts", work, 1, {**UNPREDICTED, "micro-batches": 8})
    title = "Two stages with `1f1b` and the default cut against our one device, 8 micro-batches"
    return [
        Row("1f1b", title, plain, parts, 1.6, optional=True),
        row("linear-replicas", "Two sharded replicas, share of linear", double, replicas, 0.97),
        row("linear-processes", "The same in two processes", double, processes, 0.97),
        row("linear-ensemble", "An ensemble of two, share of linear", work, {"ensemble": 2}, 0.95),
    ]


def gpu_rows(large: Work, small: Work, compile_modes: Sequence[str]) -> list[Row]:
    def on_gpus(
        name: str, work: Work, gpus: int, fixed: Settings, *axes: Sequence[Settings]
    ) -> Side:
        return Side(f"millrace-gpu-{name}", MILLRACE, work, gpus=gpus, fixed=fixed, axes=axes)

    tuned = axis("autotune", True, False)
    one = on_gpus("large", large, 1, UNPREDICTED, tuned)
    one_small = on_gpus("small", small, 1, UNPREDICTED, tuned)
    eager = Side("pytorch-gpu-eager", PYTORCH, large, gpus=1)
    eager_small = Side("pytorch-gpu-small", PYTORCH, small, gpus=1)
    compiled = replace(eager, name="pytorch-gpu-compiled", axes=[axis("compile", *compile_modes)])
    kernels = Side("millrace-gpu-kernels", KERNELS, large, gpus=1, once=True)
    stages = on_gpus("stages", large, 2, {"stages": 2, "micro-batches": 8, "schedule": "zb-h1"})
    double = replace(large, batch=2 * large.batch)
    sharded = axis("shard-optimizer", False, True)
    replicas = on_gpus("replicas", double, 2, {**UNPREDICTED, "replicas": 2}, tuned, sharded)
    return [
        Row("gpu-eager", f"Batch {large.batch}, against PyTorch eager", one, eager, 1.5),
        Row("gpu-compiled", f"Batch {large.batch}, against `torch.compile`", one, compiled, 1.1),
        Row("gpu-small", f"Batch {small.batch}, against PyTorch eager", one_small, eager_small, 3),
        Row(
            "gpu-kernels",
            "Streaming kernels, share of the copy bandwidth",
            kernels,
            None,
            0.85,
            Measure.BANDWIDTH,
        ),
        Row(
            "gpu-stages",
            "Two GPUs as stages, share of the simulated ceiling",
            stages,
            None,
            0.95,
            Measure.CEILING,
        ),
        Row(
            "gpu-replicas",
            "Two GPUs as replicas, share of linear",
            replicas,
            one,
            0.99,
            Measure.LINEAR,
        ),
    ]


def all_rows(tiny: bool, steps: int | None, data: str, gpu_precision: str) -> list[Row]:
    cpu = Work("resnet50", 128, batch=32, steps=steps or 3, warmup=1)
    epoch = Work("cnn", 28, 128, EPOCH_STEPS, warmup=5, channels=1, classes=10, data=data)
    large = Work("resnet50", 224, 256, steps or 30, warmup=10, precision=gpu_precision)
    small = replace(large, batch=8)
    compile_modes = ["reduce-overhead", "default", "max-autotune"]
    if tiny:
        cpu = replace(cpu, model="cnn", image_size=8, classes=10)
        epoch = replace(epoch, steps=3, warmup=1)
        large = replace(cpu, batch=16, precision=gpu_precision)
        small = replace(large, batch=4)
        compile_modes = ["trace-only"]  # Generating code takes a minute even for this network.
    return [
        *speed_rows(cpu),
        *([] if tiny else imported_rows(cpu)),
        *epoch_rows(epoch),
        *memory_rows(cpu),
        *scaling_rows(cpu),
        *gpu_rows(large, small, compile_modes),
    ]
