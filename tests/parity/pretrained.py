"""Check weights that come from PyTorch's world, and files that go back to it."""

import argparse
import json
import shlex
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import torchvision
from pipeline import Tensors
from resnet_parity import random_resnet, run
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

TOLERANCE = 1e-4
SKIPPED = 77
FROZEN = ("conv1", "bn1", "layer1")
CLASSIFIER = ("fc.weight", "fc.bias")
HUB_MODELS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}


class Bench:
    """The program, and a folder with a few images."""

    def __init__(self, program: Path, folder: Path, image_size: int) -> None:
        self.program = program
        self.folder = folder
        # Smooth, like photographs: on white noise a trained network's logits are nearly constant.
        coarse = torch.randn(4, 3, 14, 14)
        self.images: Tensor = torch.nn.functional.interpolate(coarse, image_size, mode="bicubic")
        save_file({"images": self.images, "labels": torch.arange(4)}, folder / "rows")

    def millrace(self, command: str, name: str, weights: Path, *flags: object) -> str:
        job = ["--model", name, "--weights", weights, "--data", self.folder / "rows", "--batch", 4]
        return run(self.program, command, *job, "--precision", "fp32", "--replicas", 1, *flags)

    def agrees(self, title: str, name: str, weights: Path, state: Tensors, stages: int) -> bool:
        """Whether `weights` give the logits that torchvision's model gives with `state`."""
        model = torchvision.models.get_model(name, num_classes=len(state["fc.bias"]))
        model.load_state_dict(state, strict=True)
        with torch.no_grad():
            expected = model.eval()(self.images)
        self.millrace(
            "eval", name, weights, "--stages", stages, "--save-outputs", self.folder / "out"
        )
        error = float((load_file(self.folder / "out")["logits"] - expected).abs().max())
        print(f"{title:44}largest error {error:.1e} in logits up to {expected.abs().max():.1f}")
        return error <= TOLERANCE


def check_hub_model(bench: Bench, name: str, weights: Path) -> bool:
    state = load_file(weights)
    results = [
        bench.agrees(f"{HUB_MODELS[name]}, stages: {stages}", name, weights, state, stages)
        for stages in (1, 3)
    ]
    return check_fine_tuning(bench, name, weights) and all(results)


def check_fine_tuning(bench: Bench, name: str, weights: Path) -> bool:
    """Two steps with a new classifier and a frozen start, then back into torchvision."""
    start, tuned = bench.folder / "start", bench.folder / "tuned"
    bench.millrace("train", name, weights, "--replace-classifier", "--steps", 0, "--save", start)
    tuning = ["--freeze", ",".join(FROZEN), "--optimizer", "sgd", "--lr", 0.02, "--steps", 2]
    report = bench.millrace(
        "train", name, weights, "--replace-classifier", *tuning, "--save", tuned, "--json"
    )

    model = torchvision.models.get_model(name, num_classes=4)
    model.load_state_dict(load_file(weights) | {k: load_file(start)[k] for k in CLASSIFIER})
    for layer in FROZEN:
        model.get_submodule(layer).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    errors = []
    for ours in json.loads(report)["losses"]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(bench.images), torch.arange(4))
        loss.backward()
        optimizer.step()
        errors.append(abs(ours - loss.item()))
    print(f"{name + ', fine-tuning':44}largest error {max(errors):.1e} in {len(errors)} losses")

    saved = load_file(tuned)
    return (
        bench.agrees(f"{name}, fine-tuned and saved", name, tuned, saved, 1)
        and max(errors) <= TOLERANCE
        and torch.equal(saved["conv1.weight"], load_file(weights)["conv1.weight"])
    )


def check_types_and_prefixes(bench: Bench, state: Tensors) -> bool:
    results = []
    for dtype, prefix in ((torch.float16, "module."), (torch.bfloat16, "_orig_mod.")):
        narrow = {k: v.to(dtype) if v.is_floating_point() else v for k, v in state.items()}
        path = bench.folder / "narrow"
        save_file({prefix + key: tensor for key, tensor in narrow.items()}, path)
        results.append(bench.agrees(f"{dtype} under {prefix}", "resnet18", path, narrow, 1))
    return all(results)


def check_conversion(bench: Bench, state: Tensors) -> bool:
    """Run the line that Millrace prints for a pickle."""
    results = []
    pickle = bench.folder / "it's a.pth"
    averaged = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    script = {"args": argparse.Namespace(lr=0.1), "model_ema": averaged, "model": state}
    for title, zipped, saved in (
        ("zip", True, {"state_dict": state}),
        ("legacy", False, state),
        ("tutorial", True, {"epoch": 3, "loss": torch.ones(()), "model_state_dict": state}),
        ("script", True, script),
    ):
        torch.save(saved, pickle, _use_new_zipfile_serialization=zipped)
        command = [str(bench.program), "eval", "--weights", str(pickle)]
        words = shlex.split(
            subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
        )
        subprocess.run([sys.executable, *words[1:]], cwd=bench.folder, check=True)
        converted = bench.folder / words[-1]
        results.append(bench.agrees(f"converted {title} pickle", "resnet18", converted, state, 1))
    return all(results)


def checksum(metadata: dict[str, str], tensors: Tensors) -> str:
    """As docs/reference/file-formats.md defines it."""
    crc = 0
    for key, value in sorted(metadata.items()):
        if key != "millrace.checkpoint.crc32":
            crc = zlib.crc32(f"{key}\0{value}\0".encode(), crc)
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}\0{str(tensor.dtype).removeprefix('torch.')}\0".encode(), crc)
        crc = zlib.crc32(struct.pack(f"<{tensor.dim()}q", *tensor.shape), crc)
        crc = zlib.crc32(tensor.numpy().tobytes(), crc)
    return f"{crc:08x}"


def check_checkpoint(bench: Bench, state: Tensors) -> bool:
    path = bench.folder / "checkpoint"
    save_file(state, bench.folder / "start")
    bench.millrace("train", "resnet18", bench.folder / "start", "--lr", 1e-5, "--checkpoint", path)
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    weights = {key: tensor for key, tensor in tensors.items() if "/" not in key}
    whole = checksum(metadata, tensors) == metadata["millrace.checkpoint.crc32"]
    print(f"the checksum of a checkpoint is {'as documented' if whole else 'WRONG'}")
    return bench.agrees("the weights in a checkpoint", "resnet18", path, weights, 1) and whole


def download() -> dict[str, Path]:
    try:
        from huggingface_hub import hf_hub_download

        return {k: Path(hf_hub_download(v, "model.safetensors")) for k, v in HUB_MODELS.items()}
    except Exception as error:  # Its types of error differ between releases and HTTP libraries.
        print(f"Skipped: the weights cannot be fetched from Hugging Face: {error}")
        sys.exit(SKIPPED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["hub", "formats"])
    parser.add_argument("--program", type=Path, required=True, help="millrace or millrace-simgpu")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.check == "hub":
            bench = Bench(arguments.program, Path(folder), 224)
            results = [check_hub_model(bench, name, path) for name, path in download().items()]
        else:
            bench = Bench(arguments.program, Path(folder), 64)
            state = random_resnet("resnet18").state_dict()
            checks = (check_types_and_prefixes, check_conversion, check_checkpoint)
            results = [check(bench, state) for check in checks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
