"""Resolving a torch device by name."""

import torch

from msaf_skip.errors import MsafSkipError


def find_device(name: str) -> torch.device:
    """Return the device with this name, if this machine has it."""
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise MsafSkipError(
            f"device={name} is not available: {str(error).splitlines()[0]}"
        ) from error
