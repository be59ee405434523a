import numpy as np
import torch
from safetensors.numpy import load_file

from msaf_skip.detectors.migration import migrate_tensors
from msaf_skip.detectors.runtime import run_graph
from msaf_skip.detectors.weights import SHIPPED
from msaf_skip.networks import structure


def test_migrate_tensors_keeps_voice_logits_of_format_2(monkeypatch):
    monkeypatch.setattr(structure, "_VOICE_MAPS", 16)
    monkeypatch.setattr(structure, "_VOICE_DILATIONS", (1, 2, 4, 8, 1))
    torch.manual_seed(0)
    narrow = structure.StructureModel().requires_grad_(False).eval()
    narrow.voice.output = torch.nn.Linear(32, 1).requires_grad_(False)
    tensors = {name: tensor.numpy() for name, tensor in narrow.state_dict().items()}
    shipped = load_file(SHIPPED / "structure-nn.safetensors")
    migrated = migrate_tensors(
        tensors, 2, lambda: {name: shipped[name].astype("f4") for name in shipped}
    )

    mel = torch.rand(1, 201, 64)
    (logits,) = run_graph("voice", migrated, mel.numpy())
    np.testing.assert_allclose(logits[..., :1], narrow.voice(mel), atol=1e-4)
    assert logits[..., 1].max() < -20
