"""The exported graphs against the definitions. If one fails: python -m msaf_skip.networks.export"""

import numpy as np
import pytest
import torch

from msaf_skip.detectors.runtime import GRAPHS, get_tensor_shapes, run_graph, run_in_torch
from msaf_skip.networks.export import GRAPH_SPECS


def test_every_graph_has_spec():
    assert {file.stem for file in GRAPHS.glob("*.onnx")} == set(GRAPH_SPECS)


@pytest.mark.parametrize("size", [1, 23])
@pytest.mark.parametrize("name", GRAPH_SPECS)
def test_graph_matches_torch_module(name, size):
    torch.manual_seed(size)
    network = GRAPH_SPECS[name].network().eval().requires_grad_(False)
    for values in network.parameters():  # Layers that start at zero would hide a difference
        values.normal_(0, (values[0].numel() + 8) ** -0.5)
    tensors = {key: values.numpy() for key, values in network.state_dict().items()}
    inputs = [tensor.numpy() for tensor in GRAPH_SPECS[name].inputs(size)]
    exported_outputs, torch_outputs = (
        run_graph(name, tensors, *inputs),
        run_in_torch(name, network, *inputs),
    )
    for exported, defined in zip(exported_outputs, torch_outputs, strict=True):
        assert np.abs(defined).max() > 0.01
        np.testing.assert_allclose(exported, defined, atol=1e-4)


@pytest.mark.parametrize("name", GRAPH_SPECS)
def test_graph_holds_no_weights_or_paths(name):
    graph = (GRAPHS / f"{name}.onnx").read_bytes()
    n_weights = sum(np.prod(shape) for shape in get_tensor_shapes(name).values())
    assert len(graph) < n_weights
    assert b".py" not in graph
