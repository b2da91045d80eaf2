"""Millrace's division of a batch, in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Split:
    """Rows go to replicas, then to micro-batches, in contiguous runs with the larger first."""

    replicas: int = 1
    micro_batches: int = 1
    frozen_statistics: tuple[str, ...] = ()


def forward_backward(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    split: Split,
    criterion: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
) -> float:
    """Add the gradients of the batch's mean loss, and return that loss.

    Batch norm sees one micro-batch at a time, and only replica 0's running statistics are kept.
    """
    for name in split.frozen_statistics:
        model.get_submodule(name).eval()
    total = 0.0
    kept: list[Tensor] = []
    for share in torch.arange(len(images)).tensor_split(split.replicas):
        for rows in share.tensor_split(split.micro_batches):
            loss = criterion(model(images[rows]), labels[rows]) * len(rows) / len(images)
            torch.autograd.backward(loss)
            total += loss.item()
        kept = kept or [buffer.clone() for buffer in model.buffers()]
    for buffer, value in zip(model.buffers(), kept, strict=True):
        buffer.copy_(value)
    return total


def state_of(model: nn.Module) -> Tensors:
    """Return copies of the parameters and the running statistics."""
    return {
        name: tensor.clone()
        for name, tensor in model.state_dict().items()
        if tensor.is_floating_point()
    }


def relative_error(out: Tensor, reference: Tensor) -> float:
    """Return ||out - reference|| / ||reference||, or infinity if that is not a number."""
    if out.shape != reference.shape:
        return float("inf")
    error = (out.double() - reference.double()).norm() / reference.double().norm()
    return float(error.nan_to_num(nan=float("inf")))
