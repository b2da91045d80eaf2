"""Compare Millrace's ResNets with torchvision's in float64, from the same weights and batch.

A tensor passes within 1e-5, or within three times the worst error that PyTorch's own fp32 makes
on tensors of its kind. Later steps of a deep network are chaotic, so only the first is compared.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from pipeline import Split, Tensors, forward_backward, relative_error, state_of
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

ROWS = 12
IMAGE_SIZE = 64
CLASSES = 10
LEARNING_RATE = 0.5
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


@dataclass(frozen=True)
class Subject:
    """Millrace's programs, the devices to run them on, and a folder for their files."""

    program: Path
    driver: Path
    devices: str
    split: Split
    folder: Path


def run(*words: object) -> str:
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{words[0]} ended with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def random_resnet(name: str) -> nn.Module:
    """Batch norm's ones and zeros would hide swapped or ignored tensors, so they are drawn too."""
    model: nn.Module = torchvision.models.get_model(name, num_classes=CLASSES)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor += torch.empty_like(tensor).uniform_(-0.25, 0.25)
    return model


def changes(before: Tensors, after: Tensors) -> Tensors:
    """Return how far each parameter moved, and the running statistics as they are."""
    return {
        name: after[name] if ".running_" in name else after[name].double() - start.double()
        for name, start in before.items()
    }


def pytorch_step(
    start: nn.Module, images: Tensor, labels: Tensor, split: Split
) -> tuple[Tensors, Tensors]:
    """Return what the driver should write, and what one step of SGD should change."""
    model = copy.deepcopy(start).to(images.dtype)
    loss = forward_backward(model, images, labels, split)
    shared = {"loss": torch.tensor(loss, dtype=torch.float64)}
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.optim.SGD(model.parameters(), lr=LEARNING_RATE).step()
    step = changes(state_of(start), state_of(model)) | shared
    return step | gradients, step


def driver_results(subject: Subject, name: str) -> Tensors:
    folder = subject.folder
    files = (folder / "start", folder / "nhwc")
    split = (subject.split.replicas, subject.split.micro_batches)
    run(subject.driver, name, *files, subject.devices, *split, folder / "gradients")
    results: Tensors = load_file(folder / "gradients")
    return results


def train_one_step(
    subject: Subject, options: dict[str, object], launcher: Sequence[str] = ()
) -> tuple[float, Tensors]:
    """Return the loss and the saved weights."""
    saved = subject.folder / "saved"
    options = options | {"steps": 1, "optimizer": "sgd", "precision": "fp32", "save": saved}
    flags = [f"--{flag}={value}" for flag, value in options.items()]
    report = json.loads(run(*launcher, subject.program, "train", "--json", "--no-shuffle", *flags))
    return report["losses"][0], load_file(saved)


def command_line_results(subject: Subject, name: str, start: Tensors) -> Tensors:
    options = {
        "model": name,
        "weights": subject.folder / "start",
        "data": subject.folder / "nchw",
        "devices": subject.devices,
        "replicas": subject.split.replicas,
        "batch": ROWS,
        "micro-batches": subject.split.micro_batches,
        "lr": LEARNING_RATE,
    }
    loss, saved = train_one_step(subject, options)
    return changes(start, saved) | {"loss": torch.tensor(loss, dtype=torch.float64)}


def kind_of(name: str) -> str:
    if name == "loss":
        return name
    return "statistics" if ".running_" in name else "parameters"


def judge(title: str, ours: Tensors, exact: Tensors, rounded: Tensors) -> bool:
    if ours.keys() != exact.keys():
        raise SystemExit(f"{title}: the names differ in {sorted(ours.keys() ^ exact.keys())}")
    passed = True
    for kind in ("loss", "statistics", "parameters"):
        names = [name for name in exact if kind_of(name) == kind]
        error, worst = max((relative_error(ours[name], exact[name]), name) for name in names)
        theirs = max(relative_error(rounded[name], exact[name]) for name in names)
        within = error <= max(1e-5, 3 * theirs)
        passed &= within
        verdict = "ok" if within else f"FAILED at {worst}"
        print(f"{title:28}{kind:12}ours {error:.1e}   PyTorch fp32 {theirs:.1e}   {verdict}")
    return passed


def check_first_step(subject: Subject, name: str) -> bool:
    model = random_resnet(name)
    images = torch.randn(ROWS, 3, IMAGE_SIZE, IMAGE_SIZE)
    labels = torch.randint(CLASSES, (ROWS,))
    nhwc = images.permute(0, 2, 3, 1).contiguous()
    save_file(model.state_dict(), subject.folder / "start")
    save_file({"images": images, "labels": labels}, subject.folder / "nchw")
    save_file({"images": nhwc, "labels": labels}, subject.folder / "nhwc")

    exact = pytorch_step(model, images.double(), labels, subject.split)
    rounded = pytorch_step(model, images, labels, subject.split)
    passed = judge(f"{name} gradients", driver_results(subject, name), exact[0], rounded[0])
    ours = command_line_results(subject, name, state_of(model))
    return judge(f"{name} step of SGD", ours, exact[1], rounded[1]) and passed


def check_layouts(subject: Subject, name: str, mpirun: list[str]) -> bool:
    """With --norm-rows 12, every layout must do what PyTorch does with two halves of 24 rows."""
    model = random_resnet(name)
    images = torch.randn(2 * ROWS, 3, IMAGE_SIZE, IMAGE_SIZE)
    labels = torch.randint(CLASSES, (2 * ROWS,))
    save_file(model.state_dict(), subject.folder / "start")
    save_file({"images": images, "labels": labels}, subject.folder / "nchw")
    kind = subject.devices.split(":")[0]
    common = {"model": name, "weights": subject.folder / "start", "batch": 2 * ROWS}
    common |= {"data": subject.folder / "nchw", "lr": LEARNING_RATE, "norm-rows": ROWS}
    passed = True
    for frozen in ((), ("bn1", "layer2")):
        split = Split(1, 2, frozen)
        exact = pytorch_step(model, images.double(), labels, split)[1]
        rounded = pytorch_step(model, images, labels, split)[1]
        for processes, replicas, stages in (
            (1, 1, 1),
            (1, 1, 2),
            (1, 2, 1),
            (1, 4, 1),
            (2, 1, 1),
            (2, 2, 1),
        ):
            options = common | {"replicas": replicas, "stages": stages}
            options["freeze-statistics"] = ",".join(frozen) or "none"
            if processes == 1:
                options["devices"] = ",".join(f"{kind}:{i}" for i in range(replicas * stages))
            launcher = [*mpirun, "-n", str(processes)] if processes > 1 else []
            loss, saved = train_one_step(subject, options, launcher)
            ours = changes(state_of(model), saved) | {
                "loss": torch.tensor(loss, dtype=torch.float64)
            }
            title = f"{processes}x{replicas}x{stages}, {len(frozen)} frozen"
            passed &= judge(title, ours, exact, rounded)
    return passed


def check_strict_loading(subject: Subject, name: str) -> None:
    sizes = {"classes": CLASSES, "image-size": 40, "batch": 2}
    _, saved = train_one_step(
        subject, {"model": name, "data": "synthetic", "devices": subject.devices, **sizes}
    )
    torchvision.models.get_model(name, num_classes=CLASSES).load_state_dict(saved, strict=True)
    print(f"{name}: torchvision loads all {len(saved)} saved tensors strictly")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["first-step", "layouts", "strict-loading"])
    parser.add_argument("--mpirun", default="mpirun", help="with its options, between spaces")
    parser.add_argument("--program", type=Path, required=True, help="millrace or millrace-simgpu")
    parser.add_argument("--driver", type=Path, required=True, help="built from gradient_driver.cpp")
    parser.add_argument("--devices", default="cpu:0")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=RESNETS, default=RESNETS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # PyTorch's rounding, and so the bound, depends on it.
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        split = Split(arguments.replicas, arguments.micro_batches)
        subject = Subject(
            arguments.program, arguments.driver, arguments.devices, split, Path(folder)
        )
        for name in arguments.models:
            torch.manual_seed(arguments.seed)
            if arguments.check == "first-step":
                passed &= check_first_step(subject, name)
            elif arguments.check == "layouts":
                passed &= check_layouts(subject, name, arguments.mpirun.split())
            else:
                check_strict_loading(subject, name)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
