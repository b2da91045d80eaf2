"""A pipeline of torch.distributed.pipelining, cut where the measured times balance."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

# By Millrace's names: PyTorch's class, and the stages on each device.
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zb-h1": (pipelining.ScheduleInterleavedZeroBubble, 1),
    "zb-v": (pipelining.ScheduleZBVZeroBubble, 2),
}


class Stage(nn.Module):
    """Takes and gives images as NHWC views, since Gloo sends only contiguous tensors."""

    def __init__(self, blocks: nn.Module, copy: bool) -> None:
        super().__init__()
        self.blocks = blocks
        self.copy = copy

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 4:
            x = x.permute(0, 3, 1, 2)
            if x.requires_grad:  # Flatten's gradient has another layout. Others are not copied.
                x.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
        y = self.blocks(x)
        y = y.permute(0, 2, 3, 1).contiguous() if y.dim() == 4 else y
        return y.clone() if self.copy else y


def block_seconds(model: nn.Sequential, images: Tensor) -> list[float]:
    """The shortest of a few forward and backward passes through each block."""
    seconds = [math.inf] * len(model)
    for _ in range(3):
        x = images.permute(0, 3, 1, 2)
        for index, block in enumerate(model):
            start = time.perf_counter()
            y = block(x)
            y.backward(y.detach())
            seconds[index] = min(seconds[index], time.perf_counter() - start)
            x = y.detach().requires_grad_()
    model.zero_grad()
    return seconds


def balanced_cut(seconds: Sequence[float], owners: Sequence[int]) -> tuple[int, ...]:
    """The first block of each later stage: the least load on a device, then on a stage."""

    def loads(cut: tuple[int, ...]) -> float:
        stages = [sum(seconds[a:b]) for a, b in itertools.pairwise((0, *cut, len(seconds)))]
        devices = [0.0] * len(owners)
        for owner, load in zip(owners, stages, strict=True):
            devices[owner] += load
        return max(devices) + max(stages)

    return min(itertools.combinations(range(1, len(seconds)), len(owners) - 1), key=loads)


def owners_of_stages(schedule: str, devices: int) -> list[int]:
    first = list(range(devices))
    return first + first[::-1] if schedule == "zb-v" else first * SCHEDULES[schedule][1]


def make_pipeline(
    model: nn.Sequential, images: Tensor, options: argparse.Namespace
) -> tuple[Callable[[Tensor, Tensor], None], list[nn.Parameter]]:
    """Returns this rank's forward and backward passes and its parameters. Resolves the cut."""
    rank = dist.get_rank()
    owners = owners_of_stages(options.schedule, options.stages)
    names = [name for name, _ in model.named_children()]
    if not options.split_before:
        seconds = torch.tensor(block_seconds(model, images.chunk(options.micro_batches)[0]))
        dist.all_reduce(seconds, dist.ReduceOp.MIN)
        cut = balanced_cut(seconds.tolist(), owners)
        options.split_before = [names[index] for index in cut]
        if rank == 0:
            shares = [f"{part.sum() / seconds.sum():.1%}" for part in seconds.tensor_split(cut)]
            print(f"the stages' shares of the time: {', '.join(shares)}", file=sys.stderr)
    bounds = [0, *map(names.index, options.split_before), len(names)]

    copy = options.schedule.startswith("zb")  # Their split backward pass refuses a view.
    stages = [
        pipelining.PipelineStage(Stage(model[first:last], copy), index, len(owners), images.device)
        for index, (first, last) in enumerate(itertools.pairwise(bounds))
        if owners[index] == rank
    ]
    kind = SCHEDULES[options.schedule][0]
    single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, labels, reduction="sum") / options.batch

    # The loss is already a share of the mean, which saves a pass over the gradients.
    schedule = kind(stages[0] if single else stages, options.micro_batches, loss, scale_grads=False)

    def forward_backward(images: Tensor, labels: Tensor) -> None:
        inputs = [images] if rank == owners[0] else []
        schedule.step(*inputs, target=labels if rank == owners[-1] else None, return_outputs=False)

    return forward_backward, [each for stage in stages for each in stage.submod.parameters()]
