"""The two networks of Montecchio et al. (2020): the CNN on audio and the MLP on skip profiles."""

import torch
from torch import nn
from torch.nn import functional

from msaf_skip.detectors.audio_nn import STRIDE, WINDOW
from msaf_skip.detectors.skipprofile_nn import WINDOW_BINS

_COLUMNS = 74  # What the convolutions and poolings leave of a window's frames
_INPUT_BANDS = 53  # The paper's poolings round down, which drops the bands above
# Loud music has levels of about 0.7, give or take a quarter.
_MEAN_LEVEL, _LEVEL_DEVIATION = 0.7, 0.25


class Cnn(nn.Module):
    """Two convolutions with pooling, a dense layer and a softmax over "boundary or not"."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, 16, (8, 6))
        self.second = nn.Conv2d(16, 32, (6, 3))
        self.dense = nn.Conv2d(32, 128, (_COLUMNS, 1))  # A dense layer that can slide
        self.output = nn.Linear(128, 2)

    def forward(self, mel: torch.Tensor, dropout: float = 0) -> torch.Tensor:
        """From (batch, frames, 64) to the logits of every ninth window, (batch, windows, 2)."""
        # Channels last, on which pooling is several times faster.
        kernels = self.first.weight.to(memory_format=torch.channels_last)
        maps = functional.conv2d(_standardize_mel(mel), kernels, self.first.bias)
        maps = functional.leaky_relu(functional.max_pool2d(maps, (3, 6)))
        maps = functional.leaky_relu(functional.max_pool2d(self.second(maps), (3, 6)))
        return self._compute_logits(self.dense(functional.dropout(maps, dropout)))

    def scan_mel(self, mel: torch.Tensor) -> torch.Tensor:
        """From (frames, 64) to the logits of all windows, (frames - 688, 2).

        Dilating in place of striding lets overlapping windows share nearly all of their work.
        """
        maps = functional.leaky_relu(_pool_dilated(self.first(_standardize_mel(mel[None])), 1))
        maps = functional.conv2d(maps, self.second.weight, self.second.bias, dilation=(3, 1))
        maps = functional.leaky_relu(_pool_dilated(maps, 3))
        dense = functional.conv2d(maps, self.dense.weight, self.dense.bias, dilation=(STRIDE, 1))
        return self._compute_logits(dense)[0, : mel.shape[0] - WINDOW + 1]

    def _compute_logits(self, dense: torch.Tensor) -> torch.Tensor:
        return self.output(functional.leaky_relu(dense[..., 0].transpose(1, 2)))


def _standardize_mel(mel: torch.Tensor) -> torch.Tensor:
    return ((mel[:, :, :_INPUT_BANDS, None] - _MEAN_LEVEL) / _LEVEL_DEVIATION).permute(0, 3, 1, 2)


def _pool_dilated(maps: torch.Tensor, dilation: int) -> torch.Tensor:
    bands = functional.max_pool2d(maps, (1, 6))
    early, late = bands[:, :, : -2 * dilation], bands[:, :, 2 * dilation :]
    return early.maximum(bands[:, :, dilation:-dilation]).maximum(late)


_HIDDEN_UNITS = 64


class FeedForward(nn.Module):
    """Five dense layers of 64 ELUs with dropout, from a window to the logit of a boundary."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(WINDOW_BINS, _HIDDEN_UNITS)
        layers: list[nn.Module] = []
        for width in [_HIDDEN_UNITS] * 4 + [1]:
            layers += [nn.ELU(), nn.Dropout(0.5), nn.Linear(_HIDDEN_UNITS, width)]
        self.rest = nn.Sequential(*layers)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Map windows (..., 300) to the logits (...) of their bin 150."""
        return self.rest(self.first(windows)).squeeze(-1)

    def scan_profile(self, signal: torch.Tensor) -> torch.Tensor:
        """Return the logit of every window of a signal, with the first layer as a convolution."""
        kernels = self.first.weight[:, None]
        hidden = nn.functional.conv1d(signal[None, None], kernels, self.first.bias)
        return self.rest(hidden[0].T).squeeze(-1)
