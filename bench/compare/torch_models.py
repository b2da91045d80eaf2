"""Millrace's models and data in PyTorch. A model is a list of blocks, so that it can be cut."""

import argparse
import gzip
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

Batches = Iterator[tuple[Tensor, Tensor]]


def cnn_blocks(channels: int, image_size: int, classes: int) -> dict[str, nn.Module]:
    """millrace::models::cnn, with its default widths."""

    def convolution(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )

    hidden = nn.Linear(32 * (image_size // 4) ** 2, 128)
    return {
        "conv1": convolution(channels, 16),
        "conv2": convolution(16, 32),
        "fc1": nn.Sequential(nn.Flatten(), hidden, nn.ReLU(inplace=True)),
        "fc2": nn.Linear(128, classes),
    }


def torchvision_blocks(name: str, classes: int) -> dict[str, nn.Module]:
    import torchvision  # Takes a second or two, which the small CNN need not wait for.

    net = torchvision.models.get_model(name, num_classes=classes)
    if not isinstance(net, torchvision.models.ResNet):
        return {name: net}
    blocks = {"conv1": nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)}
    for layer in ("layer1", "layer2", "layer3", "layer4"):
        for index, block in enumerate(getattr(net, layer)):
            blocks[f"{layer}_{index}"] = block
    return blocks | {"fc": nn.Sequential(net.avgpool, nn.Flatten(), net.fc)}


def make_model(options: argparse.Namespace) -> nn.Sequential:
    if options.model == "cnn":
        blocks = cnn_blocks(options.channels, options.image_size, options.classes)
    else:
        blocks = torchvision_blocks(options.model, options.classes)
    model = nn.Sequential(OrderedDict(blocks))
    return model.to(options.device, memory_format=torch.channels_last)


def read_idx(path: Path, header_bytes: int) -> Tensor:
    contents = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(contents, dtype=torch.uint8, offset=header_bytes)


def make_batches(options: argparse.Namespace, replica: int) -> Batches:
    """Endless batches of one replica's rows, with NHWC images that are already floats."""
    rows = options.batch // options.replicas
    shape = (options.image_size, options.image_size, options.channels)
    if not options.data:
        images = torch.randn((rows, *shape), device=options.device)
        labels = torch.randint(options.classes, (rows,), device=options.device)
        return itertools.repeat((images, labels))

    folder = Path(options.data)
    images = read_idx(folder / "train-images-idx3-ubyte.gz", 16).view(-1, *shape).float().div_(255)
    labels = read_idx(folder / "train-labels-idx1-ubyte.gz", 8).long()

    def shuffled() -> Batches:
        generator = torch.Generator().manual_seed(0)
        while True:
            order = torch.randperm(len(labels), generator=generator)
            for first in range(0, len(order) - options.batch + 1, options.batch):
                chosen = order[first + replica * rows :][:rows]
                yield images.index_select(0, chosen), labels[chosen]

    return shuffled()
