"""The training loop that every stage uses, with its optimizers and checkpoints."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import nn

from msaf_skip.detectors.registry import Detector
from msaf_skip.detectors.weights import Weights, create_network
from msaf_skip.training.methods import Schedule
from msaf_skip.util.files import write_atomically
from msaf_skip.util.parallel import show_progress
from msaf_skip.util.types import Array

_CHECKPOINT_STEPS = 200
_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)

_Optimizers = dict[str, torch.optim.Optimizer]


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) in float32, with the updates scaled to AdamW's RMS.

    `torch.optim.Muon` orthogonalizes in bfloat16, which doubles the time of a training step on a
    CPU without such instructions. It also takes no convolution kernels.
    """

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for parameters in by_shape.values():
            updates = []
            for parameter in parameters:
                if not (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM)
                updates.append(parameter.grad.lerp(state["momentum"], _MOMENTUM).flatten(1))
            orthogonal = _orthogonalize(torch.stack(updates))
            step_size = group["lr"] * 0.2 * max(orthogonal.shape[1:]) ** 0.5
            for parameter, update in zip(parameters, orthogonal, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.reshape(parameter.shape), alpha=step_size)


def _orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Push the singular values of each matrix towards 1, by five Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def initialize_network(detector: Detector, parent: Weights | None, seed: int) -> nn.Module:
    """Return a new network, initialized from `parent` where that has the tensors."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network: nn.Module = create_network(detector)
        if parent:
            network.load_state_dict(parent.network().state_dict(), strict=False)
    return network


def to_device_tensors(module: nn.Module, *arrays: Array) -> list[torch.Tensor]:
    """Return `arrays` as tensors on the device of `module`."""
    device = next(module.parameters()).device
    return [torch.from_numpy(array).to(device) for array in arrays]


def fit_network(
    network: nn.Module,
    compute_loss: Callable[[np.random.Generator], torch.Tensor],
    schedule: Schedule,
    *,
    seed: int,
    title: str,
    checkpoint: Path | None = None,
) -> None:
    """Train the parameters that need gradients, resuming from `checkpoint` if it exists.

    Each step draws from its own seed, so a resumed run ends with the same weights as a whole one.
    """
    optimizers = _create_optimizers(network, schedule)
    first = _load_checkpoint(checkpoint, network, optimizers) if checkpoint else 0
    bfloat16 = schedule.bfloat16 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    network.train()
    device = next(network.parameters()).device
    # Only the GPU in use: with no list, torch initializes every GPU.
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), show_progress(title, schedule.steps) as advance:
        advance(first)
        for step in range(first, schedule.steps):
            rng = np.random.default_rng([seed, step])
            torch.manual_seed(int(rng.integers(2**62)))
            network.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = compute_loss(rng)
            loss.backward()
            rate = schedule.get_learning_rate(step)
            for optimizer in optimizers.values():
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
            advance(1)
            if checkpoint and ((step + 1) % _CHECKPOINT_STEPS == 0 or step + 1 == schedule.steps):
                _save_checkpoint(checkpoint, step + 1, network, optimizers)
    network.eval()


def _create_optimizers(network: nn.Module, schedule: Schedule) -> _Optimizers:
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        is_hidden = parameter.ndim >= 2 and "output" not in name
        if parameter.requires_grad:
            (matrices if schedule.muon and is_hidden else others).append(parameter)
    decay = schedule.weight_decay
    optimizers: _Optimizers = {"adam": torch.optim.AdamW(others, weight_decay=decay, fused=True)}
    if matrices:
        optimizers["muon"] = Muon(matrices, decay)
    return optimizers


def _save_checkpoint(path: Path, step: int, network: nn.Module, optimizers: _Optimizers) -> None:
    states = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
    with write_atomically(path) as temporary:
        torch.save({"step": step, "network": network.state_dict(), **states}, temporary)


def _load_checkpoint(path: Path, network: nn.Module, optimizers: _Optimizers) -> int:
    """Restore the states and return the next step, which is 0 for a missing or corrupt file."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except OSError, RuntimeError, EOFError, UnpicklingError:
        return 0
    network.load_state_dict(checkpoint["network"])
    for name, optimizer in optimizers.items():
        optimizer.load_state_dict(checkpoint[name])
    return int(checkpoint["step"])
