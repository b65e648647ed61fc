"""Chooses the device to train on."""

import os

import torch

VARIABLE = "AUTOGRAD_CLINIC_DEVICE"


def choose_device(name: str | None = None) -> torch.device:
    """A GPU (CUDA or MPS) if there is one, and otherwise the CPU. Prints which.

    `name`, or else AUTOGRAD_CLINIC_DEVICE, chooses instead: "cpu" always works.
    """
    usable = ["cpu"]
    if torch.accelerator.is_available():
        usable.append(torch.device(torch.accelerator.current_accelerator() or "cpu").type)
    name = (name or os.environ.get(VARIABLE) or usable[-1]).strip().lower()
    if name.partition(":")[0] not in usable:
        raise ValueError(f"PyTorch finds no device {name!r} here. Choose {' or '.join(usable)}.")
    print(f"Device: {name}")
    return torch.device(name)
