"""Times PyTorch's training step, with the flags and the JSON keys of `millrace bench`.

PyTorch gets its fastest settings: channels_last, fused Adam, no denormal numbers, and on a GPU
cudnn.benchmark and a batch that is already there. Stages and replicas are processes, each bound to
a core of its own, and are for the CPU alone.
"""

import argparse
import contextlib
import datetime
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch_models import make_batches, make_model

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "trace-only")
DEADLOCK = datetime.timedelta(minutes=2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="resnet50", help="cnn, or one of torchvision's")
    counts = {"image-size": 128, "channels": 3, "classes": 1000, "batch": 32, "micro-batches": 1}
    counts |= {"stages": 1, "replicas": 1, "threads": 1, "warmup": 1, "steps": 3}
    for name, default in counts.items():
        add(f"--{name}", type=int, default=default, help=f"default {default}")
    add("--data", default="", help="a folder with Fashion-MNIST's files; by default random rows")
    add("--schedule", choices=("gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"), default="1f1b")
    add("--split-before", type=lambda text: text.split(","), default=[], help="such as layer3_0")
    add("--shard-optimizer", action="store_true", help="ZeroRedundancyOptimizer")
    add("--device", default="cpu", help="cpu, or such as cuda:0")
    add("--precision", choices=("fp32", "tf32", "bf16"), default="fp32")
    add("--compile", choices=COMPILE_MODES, help="torch.compile's mode")
    options = parser.parse_args()
    if min(getattr(options, name.replace("-", "_")) for name in counts) < 1:
        parser.error("every count must be at least 1")
    if options.batch % (options.replicas * options.micro_batches) != 0:
        parser.error("the batch must divide evenly among the replicas and the micro-batches")
    if options.stages > 1 and options.replicas > 1:
        parser.error("give --stages or --replicas, not both")
    if options.device != "cpu" and (options.stages * options.replicas > 1 or options.data):
        parser.error("--stages, --replicas and --data are for --device cpu")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no GPU; use --device cpu")
    return options


def resident_bytes(key: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", status)[0])


def make_passes(model: nn.Module, options: argparse.Namespace) -> Callable[[Tensor, Tensor], None]:
    """The forward and backward passes of one device, or of one replica under DDP."""
    if options.replicas > 1:
        model = nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    forward = model
    if options.compile == "trace-only":
        forward = torch.compile(model, backend="eager")
    elif options.compile:
        forward = torch.compile(model, mode=options.compile)
    kind = torch.device(options.device).type
    parts = options.micro_batches

    def forward_backward(images: Tensor, labels: Tensor) -> None:
        pairs = zip(images.permute(0, 3, 1, 2).chunk(parts), labels.chunk(parts), strict=True)
        for index, (rows, targets) in enumerate(pairs):
            defer = options.replicas > 1 and index + 1 < parts
            with model.no_sync() if defer else contextlib.nullcontext():
                with torch.autocast(kind, torch.bfloat16, options.precision == "bf16"):
                    loss = nn.functional.cross_entropy(forward(rows), targets)
                (loss / parts if parts > 1 else loss).backward()

    return forward_backward


def make_step(rank: int, options: argparse.Namespace) -> tuple[Callable[[], None], int]:
    """Returns this rank's training step, and the number of parameters that it trains."""
    model = make_model(options)
    batches = make_batches(options, rank if options.replicas > 1 else 0)
    if options.stages > 1:
        # Imported here, so that other runs do not pay for it in time and memory.
        from torch_pipeline import make_pipeline

        passes, parameters = make_pipeline(model, next(batches)[0], options)
    else:
        passes, parameters = make_passes(model, options), list(model.parameters())
    if options.shard_optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, fused=True)
    else:
        optimizer = torch.optim.Adam(parameters, fused=True)

    def step() -> None:
        passes(*next(batches))
        if any(each.grad is None for each in (parameters[0], parameters[-1])):
            raise RuntimeError("the backward pass did not reach every parameter")
        optimizer.step()
        optimizer.zero_grad()

    return step, sum(each.numel() for each in parameters)


def time_on_cpu(step: Callable[[], None], options: argparse.Namespace) -> list[float]:
    ends = [time.perf_counter()]
    for _ in range(options.warmup + options.steps):
        step()
        ends.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(ends)][options.warmup :]


def time_on_gpu(step: Callable[[], None], options: argparse.Namespace) -> list[float]:
    """The seconds between the steps' ends. The host never waits, so it may run ahead."""
    step()
    # What cudnn.benchmark tried is no part of the peak.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(options.warmup + options.steps)]
    for end in ends:
        step()
        end.record()
    torch.cuda.synchronize()
    pairs = itertools.pairwise(ends[options.warmup - 1 :])
    return [earlier.elapsed_time(later) / 1e3 for earlier, later in pairs]


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    baseline = resident_bytes("VmRSS")
    ranks = options.stages * options.replicas
    if ranks > 1:
        cores = sorted(os.sched_getaffinity(0))
        first = rank * options.threads
        os.sched_setaffinity(0, [cores[(first + i) % len(cores)] for i in range(options.threads)])
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{store}", DEADLOCK, ranks, rank)
    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    on_gpu = options.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(torch.device(options.device).index or 0)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = options.precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = options.precision != "fp32"

    step, parameters = make_step(rank, options)
    seconds = (time_on_gpu if on_gpu else time_on_cpu)(step, options)
    peak = torch.cuda.max_memory_reserved() if on_gpu else resident_bytes("VmHWM")
    totals = torch.tensor([parameters, peak, baseline])
    if ranks > 1:
        dist.all_reduce(totals)
        dist.destroy_process_group()
    if rank == 0:
        image_size = [options.image_size] * 2
        result = {
            "torch": torch.__version__,
            "settings": vars(options) | {"image_size": image_size, "optimizer": "adam"},
            "parameters": int(totals[0]) // options.replicas,
            "step_times": seconds,
            "peak_bytes": int(totals[1]),
            "baseline_bytes": 0 if on_gpu else int(totals[2]),
        }
        print(json.dumps(result), flush=True)


def main() -> None:
    options = parse_arguments()
    ranks = options.stages * options.replicas
    with tempfile.TemporaryDirectory() as folder:
        arguments = (options, f"{folder}/store")
        if ranks == 1:
            run_rank(0, *arguments)
        else:
            # Forked, so that PyTorch is imported once. No thread pool has started yet.
            torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
