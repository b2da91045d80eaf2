"""PyTorch's side of the pipeline comparison computes the gradients of the uncut model."""

import argparse
import copy
import datetime
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench/compare"))

from torch_models import make_batches, make_model  # noqa: E402
from torch_pipeline import SCHEDULES, make_pipeline  # noqa: E402

CUTS = ["conv2", "fc1", "fc2"]
PARTS = 4
WORK = {"model": "cnn", "channels": 3, "image_size": 8, "classes": 10, "batch": 8, "data": ""}
LAYOUT = {"device": "cpu", "replicas": 1, "stages": 2, "micro_batches": PARTS}


def check(schedule: str, cut: list[str]) -> None:
    options = argparse.Namespace(**WORK, **LAYOUT, schedule=schedule, split_before=cut)
    torch.manual_seed(0)
    model = make_model(options)
    whole = copy.deepcopy(model)
    images, labels = next(make_batches(options, 0))
    logits = torch.cat([whole(part.permute(0, 3, 1, 2)) for part in images.chunk(PARTS)])
    torch.nn.functional.cross_entropy(logits, labels).backward()
    expected = dict(zip(model.parameters(), whole.parameters(), strict=True))

    forward_backward, parameters = make_pipeline(model, images, options)
    forward_backward(images, labels)
    assert parameters
    for each in parameters:
        error = (each.grad - expected[each].grad).norm() / expected[each].grad.norm()
        assert error < 1e-5, f"{schedule}, cut before {cut}: an error of {error}"


def run_rank(rank: int, store: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=2), 2, rank)
    torch.set_num_threads(1)
    for schedule, (_, chunks) in SCHEDULES.items():
        for cut in [CUTS] if chunks == 2 else [[name] for name in CUTS]:
            check(schedule, cut)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (f"{folder}/store",), 2, start_method="fork"
        )
