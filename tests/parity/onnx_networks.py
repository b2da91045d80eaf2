"""Networks for the ONNX tests, and the two ways to export them.

Run as a script, it writes the small files that the C++ tests and the fuzzer read.
"""

import json
import logging
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import onnx

CLASSES = 10
TORCHVISION = {
    "resnext50_32x4d": {},
    "mobilenet_v2": {"dropout": 0.0},
    "mobilenet_v3_small": {"dropout": 0.0},
    "efficientnet_b0": {"dropout": 0.0, "stochastic_depth_prob": 0.0},
    "regnet_y_400mf": {},
    "densenet121": {},
    "vgg11_bn": {"dropout": 0.0},
    "squeezenet1_1": {"dropout": 0.0},
    "convnext_tiny": {"stochastic_depth_prob": 0.0, "layer_scale": 0.25},
}


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def pad_like(x, other):
    high, wide = other.size(2) - x.size(2), other.size(3) - x.size(3)
    return F.pad(x, [wide // 2, wide - wide // 2, high // 2, high - high // 2])


class UNet(nn.Module):
    """At 100 px its sides are 100, 50, 25 and 12, so the way up needs padding."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 24), block(24, 32)])
        self.rise = nn.ModuleList(
            [
                nn.ConvTranspose2d(32, 24, 2, 2),
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
                nn.Upsample(scale_factor=2, mode="bilinear"),
            ]
        )
        self.up = nn.ModuleList([block(48, 16), block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, CLASSES, 1)

    def forward(self, x):
        skips = []
        for level, down in enumerate(self.down):
            skips.append(x := down(F.max_pool2d(x, 2) if level else x))
        for rise, up, skip in zip(self.rise, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([skip, pad_like(rise(x), skip)], 1))
        return self.head(x)


class Medley(nn.Module):
    """One of each kind of layer."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 4)
        self.twin = nn.BatchNorm2d(4)
        self.wide = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2)
        self.groups = nn.GroupNorm(2, 4)
        self.rise = nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=4)
        self.gate = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.mix = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(4, 1, 1))
        self.fc = nn.Linear(8 * 3 * 3, 3)

    def forward(self, x):
        x = self.stem(x)
        y = F.gelu(self.groups(self.wide(F.max_pool2d(x, 3, 2, ceil_mode=True))))
        y = pad_like(F.relu6(self.twin(self.rise(y))), x)
        y = y * F.hardsigmoid(self.gate(y.mean((2, 3)))).view(-1, 4, 1, 1)
        z = F.gelu(self.mix(self.norm(x.permute(0, 2, 3, 1))), approximate="tanh")
        z = F.hardswish(self.gain * z.permute(0, 3, 1, 2) + x)
        z = F.interpolate(F.silu(z)[:, :, 1:7, 2:], size=x.shape[2:], mode="bilinear")
        x = torch.cat([torch.tanh(y), z + torch.sigmoid(z)], 1)
        return self.fc(F.avg_pool2d(F.interpolate(x, scale_factor=2), 7, ceil_mode=True).flatten(1))


def network(name):
    """Return it with its image size. Norms' ones and zeros would hide swapped tensors."""
    torch.manual_seed(1)
    if name in TORCHVISION:
        model = torchvision.models.get_model(name, num_classes=CLASSES, **TORCHVISION[name])
    else:
        model = {"unet": UNet, "medley": Medley}[name]()
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 and not key.endswith("twin.bias") and "stem.1.bias" not in key:
            tensor += torch.empty_like(tensor).uniform_(-0.25, 0.25)
    return model, {"unet": 100, "medley": 9, "vgg11_bn": 224}.get(name, 64)


def export(model, size, path, exporter, **more):
    """The guide's two lines."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for module in model.eval().modules():
        if isinstance(module, nn.Dropout):
            module.train()
    example = (torch.randn(2, 3, size, size),)
    keep = {"optimize": False}
    if exporter == "old":
        mode = torch.onnx.TrainingMode.PRESERVE
        keep = {"dynamo": False, "training": mode, "do_constant_folding": False}
    torch.onnx.export(model, example, str(path), verbose=False, **(keep | more))


def write_fixtures(folder):
    """Each file's metadata has an image, channels last, and PyTorch's logits for it."""
    model, size = network("medley")
    image = torch.randn(1, 3, size, size).round(decimals=2)
    expected = {"image": image.permute(0, 2, 3, 1), "logits": model.eval()(image)}
    for name, exporter, more in (
        ("new", "new", {}),
        ("old", "old", {}),
        ("old-opset-17", "old", {"opset_version": 17}),
        ("folded", "new", {"optimize": True}),
    ):
        export(model, size, folder / name, exporter, external_data=False, **more)
        proto = onnx.load(folder / name, format="protobuf")
        del proto.graph.value_info[:]
        for part in (proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output):
            part.ClearField("metadata_props")  # They hold stack traces.
            part.ClearField("doc_string")
        for tensor in proto.graph.initializer:
            tensor.ClearField("metadata_props")
        lists = {key: [round(v, 7) for v in t.flatten().tolist()] for key, t in expected.items()}
        onnx.helper.set_model_props(proto, {key: json.dumps(v) for key, v in lists.items()})
        (folder / name).write_bytes(proto.SerializeToString())


if __name__ == "__main__":
    write_fixtures(Path(__file__).parents[1] / "fuzz/corpus/onnx")
