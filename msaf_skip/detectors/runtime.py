"""Running a network stage: from its ONNX graph on the CPU, and with torch on other devices."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from msaf_skip.util.types import Array

if TYPE_CHECKING:
    from onnxruntime import InferenceSession
    from torch import nn

GRAPHS = Path(__file__).parent / "graphs"


def get_tensor_shapes(stage: str) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a stage's weights, by name."""
    inputs = _load_session(stage).get_inputs()
    return {node.name: tuple(node.shape) for node in inputs if "." in node.name}


def run_graph(stage: str, tensors: Mapping[str, Array], *inputs: Array) -> list[Array]:
    names = [node.name for node in _load_session(stage).get_inputs()]
    feed = {name: tensors[name] for name in names[len(inputs) :]}
    return _load_session(stage).run(None, feed | dict(zip(names, inputs, strict=False)))


def run_in_torch(stage: str, network: nn.Module, *inputs: Array) -> list[Array]:
    import torch

    device = next(network.parameters()).device
    with torch.inference_mode():
        outputs = getattr(network, stage)(*(torch.tensor(array, device=device) for array in inputs))
    tensors = outputs if isinstance(outputs, tuple) else [outputs]
    return [tensor.cpu().numpy() for tensor in tensors]


@cache
def _load_session(stage: str) -> InferenceSession:
    import onnxruntime

    # For a process that imported it before msaf_skip, with the import hook disabled.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # A second thread gains nothing, slows other programs, and would not survive a fork.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # The input length differs for every song
    graph = (GRAPHS / f"{stage}.onnx").read_bytes()
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
