"""Fine-tune timm's ResNet-18 on a folder of images: beside PyTorch, and as the guide says."""

import argparse
import contextlib
import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from PIL import Image
from pipeline import relative_error, state_of
from pretrained import download
from resnet_parity import run
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import lr_scheduler

GUIDE = Path(__file__).parents[2] / "docs/guide/fine-tuning.md"
CLASSES, BATCH, SIZE, STEPS, WARMUP = 7, 8, 64, 12, 4
RATE, DECAY = 0.003, 0.05
RECIPE = f"""--optimizer sgd --momentum 0.9 --lr {RATE} --lr-warmup {WARMUP} --lr-schedule cosine
    --weight-decay {DECAY} --no-decay *.bias,*bn* --lr-scale fc=10 --label-smoothing 0.1
    --clip-grad-norm 2 --freeze conv1,bn1 --freeze-statistics * --steps {STEPS} --batch {BATCH}"""


def pictures(labels):
    """A smooth pattern for each class, under smooth noise. Values lie from 0 to 1."""
    patterns = torch.randn(CLASSES, 3, 6, 6, generator=torch.Generator().manual_seed(1))
    coarse = patterns[labels] + 0.7 * torch.randn(len(labels), 3, 6, 6)
    return nn.functional.interpolate(coarse, SIZE, mode="bicubic").sigmoid()


def recipe_in_pytorch(start, images, labels):
    model = torchvision.models.resnet18(num_classes=CLASSES)
    model.load_state_dict(start)
    model.to(images.dtype).eval()
    groups = [
        {
            "params": [parameter],
            "lr": RATE * (10 if name.startswith("fc.") else 1),
            "weight_decay": 0 if name.endswith(".bias") or "bn" in name else DECAY,
        }
        for name, parameter in model.named_parameters()
        if parameter.requires_grad_(not name.startswith(("conv1.", "bn1."))).requires_grad
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    phases = [
        lr_scheduler.LinearLR(optimizer, 1 / WARMUP, total_iters=WARMUP - 1),
        lr_scheduler.CosineAnnealingLR(optimizer, STEPS - WARMUP),
    ]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [WARMUP])
    losses = []
    for rows, targets in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(rows), targets, label_smoothing=0.1)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64), state_of(model)


def check_recipe(program, weights):
    """Each loss, and the distance that the weights went, against float64."""
    labels = torch.randint(CLASSES, (STEPS * BATCH,))
    images = 4 * pictures(labels) - 2
    save_file({"images": images, "labels": labels}, "rows")
    job = [program, "train", "--model", "resnet18", "--data", "rows", "--precision", "fp32"]
    run(*job, "--weights", weights, "--replace-classifier", "--steps", 0, "--save", "start")
    start = load_file("start")
    losses, exact = recipe_in_pytorch(start, images.double(), labels)
    rounded = recipe_in_pytorch(start, images, labels)

    def errors(own_losses, state):
        moved = [torch.cat([(s[k] - start[k]).flatten() for k in exact]) for s in (state, exact)]
        return float((own_losses - losses).abs().max()), relative_error(*moved)

    theirs = errors(*rounded)
    print(f"{'PyTorch in fp32':28}losses {theirs[0]:.1e}   weights' change {theirs[1]:.1e}")
    passed = True
    for layout in ("--replicas 1", "--stages 4 --replicas 1", "--replicas 2"):
        flags = [*RECIPE.split(), *layout.split(), "--no-shuffle", "--json"]
        report = json.loads(run(*job, "--weights", "start", *flags, "--save", "tuned"))
        ours = errors(torch.tensor(report["losses"], dtype=torch.float64), load_file("tuned"))
        print(f"{layout:28}losses {ours[0]:.1e}   weights' change {ours[1]:.1e}")
        passed &= all(own <= max(1e-5, 3 * other) for own, other in zip(ours, theirs, strict=True))
    return passed


def tinted(labels):
    """Pictures whose class shows in any crop, mirrored or not."""
    tints = (labels[:, None] >> torch.arange(3)) & 1
    return 0.7 * pictures(labels) + 0.3 * tints[:, :, None, None]


def write_photos(folder, count, by_class=True):
    labels = torch.arange(count) % CLASSES
    for index, (label, picture) in enumerate(zip(labels.tolist(), tinted(labels), strict=True)):
        path = Path(folder, f"kind{label}" if by_class else "", f"kind{label}-{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * picture).byte().permute(1, 2, 0).numpy()).save(path)


def check_guide(program, weights):
    """The page's commands, on small images: one device, four stages, and the predictions."""
    write_photos("photos/train", 160)
    write_photos("photos/val", 70)
    write_photos("new", 14, by_class=False)
    text = GUIDE.read_text().replace("\\\n", "").replace('"$weights"', str(weights))
    train, predict = (
        [program, *shlex.split(line), "--json"] for line in re.findall("\nmillrace (.*)", text)
    )
    alone, staged = (
        json.loads(run(*train, "--image-size", SIZE, "--stages", stages))["best"]
        for stages in (1, 4)
    )
    found = json.loads(run(*predict))["predictions"]
    right = sum(Path(image["file"]).name.startswith(image["class"]) for image in found)
    print(f"one device {alone}\nfour stages {staged}\n{right} of {len(found)} predicted rightly")
    return alone["accuracy"] == staged["accuracy"] > 0.8 and right > 0.8 * len(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["recipe", "guide"])
    parser.add_argument("--program", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    check = check_recipe if arguments.check == "recipe" else check_guide
    program, weights = arguments.program.resolve(), download()["resnet18"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return 0 if check(program, weights) else 1


if __name__ == "__main__":
    sys.exit(main())
