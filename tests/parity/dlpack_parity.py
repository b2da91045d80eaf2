"""PyTorch's RMSprop trains Millrace's parameters in place, through DLPack.

The result must equal a float64 PyTorch model that starts from the same weights.
"""

import ctypes
import sys

import torch
from torch import nn

ROWS = 6
POINTER = ctypes.c_void_p


def capsule_function(name: str, result: type, *arguments: type) -> "ctypes._FuncPointer":
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def take(pointer: int) -> torch.Tensor:
    new = capsule_function("PyCapsule_New", ctypes.py_object, POINTER, ctypes.c_char_p, POINTER)
    return torch.from_dlpack(new(pointer, b"dltensor", None))


def give(tensor: torch.Tensor) -> POINTER:
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    get = capsule_function("PyCapsule_GetPointer", POINTER, ctypes.py_object, ctypes.c_char_p)
    rename = capsule_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
    pointer = get(capsule, b"dltensor")
    rename(capsule, b"used_dltensor")
    return POINTER(pointer)


def reference_model() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32)):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(32 * 3 * 3, 128), nn.ReLU(), nn.Linear(128, 5)]
    return nn.Sequential(*layers).double()


def main() -> None:
    bridge = ctypes.PyDLL(sys.argv[1])
    bridge.bridge_open.restype = bridge.bridge_parameter.restype = POINTER
    bridge.bridge_backward.restype = ctypes.c_double
    trainer = POINTER(bridge.bridge_open(ROWS))

    model = reference_model()
    count = len(list(model.parameters()))
    assert bridge.bridge_parameter(trainer, count, False) is None
    values = [take(bridge.bridge_parameter(trainer, i, False)) for i in range(count)]
    sums = [take(bridge.bridge_parameter(trainer, i, True)) for i in range(count)]
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data.copy_(value)
    start = [value.double() for value in values]

    ours = torch.optim.RMSprop(values, eps=0.1)
    theirs = torch.optim.RMSprop(model.parameters(), eps=0.1)
    torch.manual_seed(0)
    for _ in range(3):
        images, labels = torch.randn(ROWS, 3, 12, 12), torch.randint(5, (ROWS,))
        nhwc = images.permute(0, 2, 3, 1).contiguous()
        scale = bridge.bridge_backward(trainer, give(nhwc), give(labels))
        for value, total in zip(values, sums, strict=True):
            value.grad = total * scale
        ours.step()
        bridge.bridge_commit(trainer)

        theirs.zero_grad()
        nn.functional.cross_entropy(model(images.double()), labels).backward()
        theirs.step()

    for parameter, value, first in zip(model.parameters(), values, start, strict=True):
        error = float((value - parameter.data).norm() / (parameter.data - first).norm())
        print(f"{tuple(value.shape)}: {error:.1e} of the change")
        assert error < 1e-3
    bridge.bridge_close(trainer)


if __name__ == "__main__":
    main()
