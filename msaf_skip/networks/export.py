"""Writing the graphs that detectors run. After changing a network, run this module.

A graph holds no weights: it takes them as further inputs, under their names in a weights file.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from msaf_skip.audio.spectra import N_MELS
from msaf_skip.detectors.runtime import GRAPHS
from msaf_skip.detectors.structure import frame_features
from msaf_skip.detectors.structure.bar_features import BAR_WIDTHS, PAIR_WIDTHS
from msaf_skip.detectors.structure.frame_features import FEATURE_WIDTHS
from msaf_skip.networks.paper import Cnn, FeedForward
from msaf_skip.networks.structure import FusionModel, StructureModel


@dataclass(frozen=True)
class GraphSpec:
    """A stage to export. `inputs(n)` makes examples; axes that vary with n are dynamic."""

    network: type[nn.Module]
    inputs: Callable[[int], Sequence[torch.Tensor]]


def _create_ensemble_inputs(n_tokens: int) -> list[torch.Tensor]:
    steps = n_tokens * frame_features.TOKEN_STEPS
    return [
        torch.randn(steps, frame_features.STEP_FRAMES * sum(FEATURE_WIDTHS.values())),
        torch.randint(steps + 1, (len(frame_features.DILATIONS), 3 * steps)),
        torch.ones(n_tokens, n_tokens, dtype=torch.bool),
    ]


GRAPH_SPECS = {
    "scan_mel": GraphSpec(Cnn, lambda n: [torch.rand(700 + n, N_MELS)]),
    "scan_profile": GraphSpec(FeedForward, lambda n: [torch.randn(300 + n)]),
    "members": GraphSpec(StructureModel, _create_ensemble_inputs),
    "rhythm": GraphSpec(
        StructureModel,
        lambda n: [
            torch.randn(n, frame_features.RHYTHM_FEATURE_COUNT),
            torch.randint(n, (len(frame_features.RHYTHM_DILATIONS), 3 * n)),
        ],
    ),
    "voice": GraphSpec(StructureModel, lambda n: [torch.rand(1, 2 * n + 1, N_MELS)]),
    "form": GraphSpec(
        StructureModel,
        lambda n: [
            torch.randn(16 + n, sum(BAR_WIDTHS.values())),
            torch.randn(16 + n, 16 + n, sum(PAIR_WIDTHS.values())),
        ],
    ),
    "listeners": GraphSpec(FusionModel, lambda n: [torch.randn(1, 2, 100 + n)]),
}


class _MethodModule(nn.Module):
    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self._name = network, name

    def forward(self, *inputs: torch.Tensor) -> object:
        return getattr(self.network, self._name)(*inputs)


def export_graph(name: str, path: Path) -> None:
    import onnx
    from onnxscript.optimizer import optimize

    spec = GRAPH_SPECS[name]
    module = _MethodModule(spec.network(), name).eval()
    inputs, longer = spec.inputs(7), spec.inputs(8)
    dynamic_axes = [
        {
            axis: torch.export.Dim.DYNAMIC
            for axis, size in enumerate(tensor.shape)
            if size != other.shape[axis]
        }
        for tensor, other in zip(inputs, longer, strict=True)
    ]
    program = torch.onnx.export(
        module,
        tuple(inputs),
        dynamic_shapes=(tuple(dynamic_axes),),
        opset_version=18,
        optimize=False,
    )
    assert program is not None
    # Weights become inputs first, or their values would be folded into the graph.
    graph = program.model.graph
    for key in module.state_dict():
        if (weight := graph.initializers.pop(key, None)) is not None and weight.uses():
            weight.name, weight.const_value = key.removeprefix("network."), None
            graph.inputs.append(weight)
    optimize(program.model)
    model = program.model_proto
    # The exporter's metadata includes local file paths.
    for entry in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        entry.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    onnx.save(model, path)


if __name__ == "__main__":
    for graph_name in GRAPH_SPECS:
        export_graph(graph_name, GRAPHS / f"{graph_name}.onnx")
