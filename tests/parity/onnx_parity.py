"""Import PyTorch's networks through ONNX, train them on two stages, and export them again.

Gradients pass within 1e-4 of float64, or within three times the error of PyTorch's own fp32.
"""

import argparse
import copy
import importlib.util
import tempfile
from pathlib import Path

if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
    print("Skipped: install onnxruntime and onnxscript beside PyTorch.")
    raise SystemExit(77)

import torch  # Before ONNX Runtime, which would load the system's older libstdc++.

# isort: split
import onnxruntime
import torch.nn.functional as F
from onnx_networks import TORCHVISION, export, network
from pipeline import relative_error
from resnet_parity import run
from safetensors.torch import load_file, save_file

import onnx

ROWS = 4


def gradients(start, images, labels):
    model = copy.deepcopy(start).to(images.dtype).train()
    F.cross_entropy(model(images), labels).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def worst_error(found, exact):
    """A bias before a norm has no gradient, so a tensor's error counts against a typical size."""
    typical = torch.stack([tensor.square().mean().sqrt() for tensor in exact.values()]).median()
    return max(
        float((found[name] - tensor).norm() / tensor.norm().clamp(typical * tensor.numel() ** 0.5))
        for name, tensor in exact.items()
    )


def check(name, exporter, options, folder):
    model, size = network(name)
    path = folder / "net.onnx"
    export(model, size, path, exporter)
    images = torch.randn(ROWS, 3, size, size)
    logits = model.eval()(images).detach()
    labels = torch.randint(logits.shape[1], logits[:, 0].shape)
    batch = {"images": images.permute(0, 2, 3, 1).contiguous(), "labels": labels}
    save_file(batch, folder / "batch")
    run(options.driver, path, "-", folder / "batch", options.devices, 1, 1, folder / "found")
    found = load_file(folder / "found")
    errors = {"logits": (relative_error(found["logits"].movedim(-1, 1), logits), 1e-4)}
    exact = gradients(model, images.double(), labels)
    bound = max(1e-4, 3 * worst_error(gradients(model, images, labels), exact))
    errors["gradients"] = (worst_error(found, exact), bound)

    trained, served = folder / "trained.safetensors", folder / "served.onnx"
    step = ("--data", "synthetic", "--steps", 1, "--batch", ROWS, "--optimizer", "sgd")
    run(options.program, "train", "--model", path, *step, "--lr", 1e-5, "--save", trained)
    model.load_state_dict(load_file(trained), strict=True)
    run(options.program, "export", "--weights", trained, "--output", served)
    onnx.checker.check_model(served, full_check=True)
    (output,) = onnxruntime.InferenceSession(served).run(None, {"images": images[:3].numpy()})
    errors["export"] = (relative_error(torch.tensor(output), model(images[:3]).detach()), 1e-4)
    figures = ", ".join(f"{key} {error:.1e} of {most:.0e}" for key, (error, most) in errors.items())
    print(f"{name}, {exporter} exporter: {figures}", flush=True)
    return all(error <= most for error, most in errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--driver", type=Path, required=True)
    parser.add_argument("--devices", default="cpu:0,cpu:1")
    parser.add_argument("--models", nargs="+", default=["medley", "unet", *TORCHVISION])
    parser.add_argument("--exporters", nargs="+", default=["new", "old"])
    options = parser.parse_args()
    passed = True
    for name in options.models:
        for exporter in options.exporters:
            with tempfile.TemporaryDirectory() as folder:
                passed &= check(name, exporter, options, Path(folder))
    raise SystemExit(0 if passed else "Some errors are past their bounds.")


if __name__ == "__main__":
    main()
