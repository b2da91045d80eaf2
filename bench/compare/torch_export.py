"""Writes one of torchvision's networks for Millrace: NAME IMAGE_SIZE CLASSES FILE."""

import sys

import torch
import torchvision

name, size, classes, path = sys.argv[1:]
model = torchvision.models.get_model(name, num_classes=int(classes))
example = torch.randn(2, 3, int(size), int(size))
torch.onnx.export(
    model,
    (example,),
    path,
    dynamo=False,
    training=torch.onnx.TrainingMode.PRESERVE,
    do_constant_folding=False,
)
