"""Check the evaluation transform against torchvision's, through `millrace eval`."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from resnet_parity import random_resnet, run
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchvision import datasets, transforms

PIXEL_TOLERANCE = 2e-6  # One level of a byte is 0.017.
LOGIT_TOLERANCE = 1e-4
ORIENTATION = 274  # EXIF's tag.
CLASSES = ["B", "a10", "a_1", "b"]
KINDS: list[tuple[str, str, dict[str, Any]]] = [
    ("RGB", "JPEG", {"subsampling": 0}),
    ("RGB", "JPEG", {"subsampling": 1}),
    ("RGB", "JPEG", {"subsampling": 2, "progressive": True}),
    ("RGB", "JPEG", {"subsampling": 2}),
    ("L", "JPEG", {}),
    ("CMYK", "JPEG", {}),
    ("RGB", "PNG", {}),
    ("RGBA", "PNG", {}),
    ("LA", "PNG", {}),
    ("P", "PNG", {}),
    ("1", "PNG", {}),
    ("RGB", "WEBP", {}),
    ("RGBA", "WEBP", {"lossless": True}),
    ("RGB", "TIFF", {"compression": "tiff_lzw"}),
    ("RGB", "BMP", {}),
    ("P", "GIF", {}),
    ("RGB", "PPM", {}),
]
SIZES = [(375, 500), (500, 333), (256, 343), (13, 17), (40, 700), (901, 640)]


def write_images(folder: Path) -> None:
    """Noise, which shows any shift or other filter, in every kind of file and all named .JPEG."""
    random = np.random.default_rng(0)
    for index in range(2 * len(KINDS)):
        mode, container, options = KINDS[index % len(KINDS)]
        height, width = SIZES[index % len(SIZES)]
        bands = "CMYK" if mode == "CMYK" else "RGBA"
        coarse = Image.frombytes(bands, (width // 3, height // 3), random.bytes(4 * height * width))
        image = coarse.resize((width, height), Image.Resampling.NEAREST)
        path = folder / CLASSES[index % 4] / f"{index}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[ORIENTATION] = index % 8 + 1
        (image.convert("RGB") if mode == "P" else image).convert(mode).save(
            path, container, exif=exif, **options
        )


def as_a_viewer_shows(path: str) -> Image.Image:
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def expected_rows(folder: Path, resize: int, crop: int, interpolation: str) -> Tensor:
    steps = [
        transforms.Resize(resize, transforms.InterpolationMode(interpolation)),
        transforms.CenterCrop(crop),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    images = datasets.ImageFolder(folder, transforms.Compose(steps), loader=as_a_viewer_shows)
    return torch.stack([row for row, _ in images])


def identity_mlp(size: int) -> dict[str, Tensor]:
    """Its logits are its inputs: relu(x) - relu(-x)."""
    both = torch.cat([torch.eye(size), -torch.eye(size)])
    return {
        "fc1.weight": both,
        "fc1.bias": torch.zeros(2 * size),
        "fc2.weight": both.T.contiguous(),
        "fc2.bias": torch.zeros(size),
    }


def logits_of(program: Path, folder: Path, weights: dict[str, Tensor], *flags: object) -> Tensor:
    save_file(weights, folder / "weights")
    files = ["--weights", folder / "weights", "--data", folder / "images"]
    files += ["--class-names", ",".join(CLASSES)]
    run(program, "eval", *files, "--precision", "fp32", "--save-outputs", folder / "out", *flags)
    return load_file(folder / "out")["logits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True)
    program = parser.parse_args().program
    torch.manual_seed(0)
    results = []

    def check(title: str, ours: Tensor, expected: Tensor, tolerance: float) -> None:
        error = float((ours - expected).abs().max())
        print(f"{title:48}largest error {error:.1e} in values up to {expected.abs().max():.1f}")
        results.append(error <= tolerance)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_images(folder / "images")
        for resize, crop, interpolation, flags in [
            (24, 21, "bilinear", []),
            (20, 19, "bicubic", ["--crop-fraction", "0.95", "--interpolation", "bicubic"]),
            (320, 16, "bilinear", ["--crop-fraction", "0.05"]),
        ]:
            rows = expected_rows(folder / "images", resize, crop, interpolation).flatten(1)
            weights = identity_mlp(rows.shape[1])
            ours = logits_of(program, folder, weights, "--model=mlp", "--image-size", crop, *flags)
            check(f"pixels, {interpolation} to {resize}, crop {crop}", ours, rows, PIXEL_TOLERANCE)

        model = random_resnet("resnet18").eval()
        with torch.no_grad():
            expected = model(expected_rows(folder / "images", 256, 224, "bilinear"))
        ours = logits_of(program, folder, model.state_dict(), "--model=resnet18", "--batch=11")
        check("resnet18's logits, with no flag", ours, expected, LOGIT_TOLERANCE)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
