"""Time Millrace's loader and torchvision's ImageFolder in turn, on one core and the same JPEGs."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

BATCH = 32
TARGET = 1.5
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OURS = "Millrace"
SAME_WORK = "ImageFolder, Pillow, uint8"


def write_photos(folder: Path, count: int) -> None:
    """500 x 375 pixels with a photograph's 1/f spectrum. Every other one has subsampled chroma."""
    random = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(750)[:, None], np.fft.rfftfreq(1000)) + 0.002
    planes = np.fft.irfft2(np.fft.rfft2(random.normal(size=(3, 750, 1000))) / frequency)
    planes = planes / planes.std() * np.array([50, 10, 10])[:, None, None] + 128
    bands = [Image.fromarray(plane) for plane in planes.clip(0, 255).astype(np.uint8)]
    scene = Image.merge("YCbCr", bands)
    for index in range(count):
        height, width = (500, 375) if index % 4 == 3 else (375, 500)
        top, left = random.integers(750 - height), random.integers(1000 - width)
        path = folder / f"class{index % 8}" / f"{index}.JPEG"
        path.parent.mkdir(exist_ok=True)
        photo = scene.crop((left, top, left + width, top + height))
        photo.save(path, quality=85, subsampling=index % 2 * 2)


def torch_datasets(folder: Path, purpose: str) -> dict[str, Any]:
    def crop(module: Any) -> list[Any]:
        if purpose == "train":
            return [module.RandomResizedCrop(224), module.RandomHorizontalFlip()]
        return [module.Resize(256), module.CenterCrop(224)]

    def images(steps: list[Any], **options: Any) -> Any:
        return datasets.ImageFolder(folder, transforms.Compose(steps), **options)

    floats = [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
    return {
        "ImageFolder, Pillow, normalised floats": images(crop(transforms) + floats),
        SAME_WORK: images(crop(transforms) + [transforms.PILToTensor()]),
        "ImageFolder, decode_image and v2, uint8": images(
            crop(v2), loader=partial(io.decode_image, mode="RGB")
        ),
    }


def torch_rate(dataset: Any) -> float:
    """Images per second of CPU time. A worker process would only add its hand-over."""
    start = time.process_time()
    loader = torch.utils.data.DataLoader(dataset, batch_size=BATCH, shuffle=True)
    rows = sum(len(labels) for _, labels in loader)
    return rows / (time.process_time() - start)


def our_figure(program: Path, folder: Path, name: str) -> dict[str, float]:
    command = [str(program), str(folder), f"--benchmark_filter={name}", "--benchmark_format=json"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)["benchmarks"][0]


def compare(program: Path, folder: Path, purpose: str, rounds: int) -> dict[str, float]:
    """Prints a table, and returns how many times as fast Millrace is as each side."""
    sides: dict[str, Callable[[], float]] = {
        OURS: lambda: our_figure(program, folder, purpose)["items_per_second"]
    }
    for name, dataset in torch_datasets(folder, purpose).items():
        dataset[0]  # Loads the decoder.
        sides[name] = partial(torch_rate, dataset)
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            rates[name].append(measure())
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ratios = {name: medians[OURS] / median for name, median in medians.items()}
    print(f"{purpose}: images per second on one core, median and range of {rounds}")
    for name, values in rates.items():
        spread = f"({min(values):.0f} to {max(values):.0f})"
        print(f"  {name:42}{medians[name]:6.0f} {spread:16}{ratios[name]:5.2f}x")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/bench/loader_bench"))
    parser.add_argument("--folder", type=Path, help="of classes of JPEGs (default: generated)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not options.program.is_file():
        sys.exit(f"{options.program} is missing; build the target loader_bench")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if options.folder is None:
            write_photos(folder, 8 * BATCH)
        sizes = [os.path.getsize(path) for path, _ in datasets.ImageFolder(folder).samples]
        print(f"{len(sizes)} files of {statistics.mean(sizes) / 1000:.0f} kB on average")
        epochs = our_figure(options.program, folder, "boundary")
        boundary, step = epochs["boundary_seconds"], epochs["step_seconds"]
        print(f"an epoch boundary costs {boundary * 1e3:.1f} ms, and a step {step * 1e3:.1f} ms")
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        ratios = compare(options.program, folder, "train", options.rounds)
        compare(options.program, folder, "evaluate", options.rounds)
    if ratios[SAME_WORK] < TARGET or boundary >= step:
        sys.exit(f"missed: {TARGET}x against '{SAME_WORK}', and a boundary under one step")


if __name__ == "__main__":
    main()
