import pytest
import torch

from msaf_skip.training.loop import Muon


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_matches_torch_to_bfloat16_precision(shape):
    torch.manual_seed(0)
    initial = torch.randn(shape)
    actual, expected = (torch.nn.Parameter(initial.clone()) for _ in range(2))
    optimizers = (
        Muon([actual], weight_decay=0.1),
        torch.optim.Muon([expected], weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(5):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * (expected - initial).norm()
