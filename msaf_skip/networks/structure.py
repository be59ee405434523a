"""The torch modules of `structure-nn` and `structure-skip-nn`. docs/models.md has a diagram."""

import torch
from torch import nn
from torch.nn import functional

from msaf_skip.detectors.migration import SUNG_LOGIT, VOICE_BAND_GROUPS
from msaf_skip.detectors.structure.bar_features import BAR_WIDTHS, PAIR_WIDTHS
from msaf_skip.detectors.structure.frame_features import (
    DILATION_GROUPS,
    DILATIONS,
    FEATURE_WIDTHS,
    FIRST_FUNCTION,
    RHYTHM_DILATIONS,
    RHYTHM_FEATURE_COUNT,
    STEP_FRAMES,
    TOKEN_STEPS,
    VOICE,
)
from msaf_skip.detectors.structure.structure_skip_nn import STRIDE
from msaf_skip.segmentation import FUNCTIONS

_LAYER_DROPOUT = 0.1


class DilatedResidualLayer(nn.Module):
    """A residual 3-tap convolution whose taps are given by `build_gather_indices`."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.mix = nn.Linear(3 * channels, hidden)
        self.out = create_zero_linear(hidden, channels)

    def forward(self, state: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        dropout = _LAYER_DROPOUT * self.training
        if dropout and torch.rand(()) < dropout:
            return state
        gathered = functional.pad(normalize_state(state), (0, 0, 0, 1)).index_select(0, indices)
        residual = self.out(functional.relu(self.mix(gathered.view(-1, self.mix.in_features))))
        return state.add(residual, alpha=1 / (1 - dropout))


def normalize_state(state: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(state, state.shape[-1:])


def create_zero_linear(n_inputs: int, n_outputs: int) -> nn.Linear:
    """Return a linear layer with zero weights, so that its residual branch starts inactive."""
    layer = nn.Linear(n_inputs, n_outputs)
    nn.init.zeros_(layer.weight)
    return layer


_FORM_CHANNELS = 48
_PAIR_CHANNELS = 16
_FORM_HEADS = 4
_FORM_DILATIONS = (1, 2, 4, 8, 1, 4)  # Bars
_MAX_BAR_DISTANCE = 17  # Distances up to this many bars have their own embedding
_FORM_DROPOUT = 0.1


class FormNetwork(nn.Module):
    """Predicts boundaries, labels and letters from bar-level self-similarity matrices.

    It is not given the ensemble's boundaries or labels. With them, it learns to rely on an accuracy
    that the ensemble has only on its training songs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Linear(sum(BAR_WIDTHS.values()), _FORM_CHANNELS)
        self.pair_input = nn.Linear(sum(PAIR_WIDTHS.values()), _PAIR_CHANNELS)
        self.distances = nn.Parameter(
            0.3 * torch.randn((2 * _MAX_BAR_DISTANCE + 1) * _PAIR_CHANNELS)
        )
        self.rounds = nn.ModuleList(_FormBlock(dilation) for dilation in _FORM_DILATIONS)
        self.output = nn.Linear(_FORM_CHANNELS, 1 + len(FUNCTIONS))
        self.pair_output = nn.Linear(_PAIR_CHANNELS, 2)

    def forward(self, bars: torch.Tensor, pairs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Map `compute_form_inputs` to the logits of each bar and of each pair of bars.

        A bar has a boundary logit and the label logits. A pair has those of the same letter and of
        the same section.
        """
        state = functional.dropout(self.input(bars), _FORM_DROPOUT, self.training)
        pair_state = self.pair_input(pairs)
        positions = torch.arange(bars.shape[0], device=bars.device)
        offsets = (positions[:, None] - positions).clamp(
            -_MAX_BAR_DISTANCE, _MAX_BAR_DISTANCE
        ) + _MAX_BAR_DISTANCE
        distances = self.distances.view(-1, _PAIR_CHANNELS).to(pair_state.dtype)
        pair_state = pair_state + distances.index_select(0, offsets.flatten()).view_as(pair_state)
        for block in self.rounds:
            state, pair_state = block(state, pair_state)
        pair_logits = self.pair_output(pair_state)
        return self.output(normalize_state(state)), (pair_logits + pair_logits.transpose(0, 1)) / 2


class _FormBlock(nn.Module):
    """Updates the pair states by a convolution, then the bar states by attention over the pairs."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self._reach = dilation
        self.roles = nn.Linear(_FORM_CHANNELS, 2 * _PAIR_CHANNELS + _FORM_CHANNELS)
        self.nearby = nn.Conv2d(
            _PAIR_CHANNELS, _PAIR_CHANNELS, 3, padding=dilation, dilation=dilation
        )
        self.attention = nn.Linear(_PAIR_CHANNELS, _FORM_HEADS)
        self.mix = nn.Linear(4 * _FORM_CHANNELS + 2 * _PAIR_CHANNELS, _FORM_CHANNELS)
        self.out = create_zero_linear(_FORM_CHANNELS, _FORM_CHANNELS)

    def forward(
        self, state: torch.Tensor, pair_state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normalized = normalize_state(state)
        row, column, values = self.roles(normalized).split(
            [_PAIR_CHANNELS, _PAIR_CHANNELS, _FORM_CHANNELS], 1
        )
        nearby = self.nearby(pair_state[None].permute(0, 3, 1, 2)).squeeze(0).permute(1, 2, 0)
        pair_update = functional.relu(nearby + row[:, None] * column)
        attention = self.attention(pair_update).permute(2, 0, 1).softmax(dim=2)
        attended = attention @ values.unflatten(1, (_FORM_HEADS, -1)).transpose(0, 1)
        padded = functional.pad(normalized, (0, 0, self._reach, self._reach))
        combined = (
            normalized,
            padded[: -2 * self._reach],
            padded[2 * self._reach :],
            attended.transpose(0, 1).flatten(1),
            3 * pair_update.mean(dim=1),  # The repetition count, which a softmax normalizes away
            pair_update.flatten(0, 1)[:: normalized.shape[0] + 1],
        )
        residual = functional.relu(self.mix(torch.cat(combined, dim=1)))
        return state + self.out(
            functional.dropout(residual, _FORM_DROPOUT, self.training)
        ), pair_state + pair_update


_MEMBER_COUNT = 3
_MEMBER_CHANNELS = 64
_MEMBER_HEADS = 4


class Ensemble(nn.ModuleList):
    """Networks of one architecture that are trained independently and averaged."""

    def __init__(self) -> None:
        super().__init__(EnsembleMember() for _ in range(_MEMBER_COUNT))

    def forward(
        self, features: torch.Tensor, indices: torch.Tensor, same_song: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each member's logits, (members, frames, columns), and all their last layers."""
        logits, states = zip(
            *(member(features, indices, same_song) for member in self), strict=True
        )
        return torch.stack(logits), torch.cat(states, dim=1)


class EnsembleMember(nn.Module):
    """Predicts boundaries, downbeats, labels and voice activity for every frame.

    Dilations in bars make the receptive field scale with the tempo. Dilations at repetition lags
    let a clear boundary in one chorus locate the same boundary in the next.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Linear(STEP_FRAMES * sum(FEATURE_WIDTHS.values()), _MEMBER_CHANNELS)
        self.groups = nn.ModuleList(
            nn.ModuleList(DilatedResidualLayer(_MEMBER_CHANNELS, _MEMBER_CHANNELS) for _ in group)
            for group in DILATION_GROUPS
        )
        self.overviews = nn.ModuleList(_GlobalAttention() for _ in DILATION_GROUPS[1:])
        self.output = nn.Linear(_MEMBER_CHANNELS, STEP_FRAMES * VOICE)
        nn.init.constant_(self.output.bias.view(STEP_FRAMES, -1)[:, :FIRST_FUNCTION], -3)
        # Without voice labels, it predicts a voice in every frame.
        self.voice_output = create_zero_linear(_MEMBER_CHANNELS, STEP_FRAMES)
        nn.init.constant_(self.voice_output.bias, SUNG_LOGIT)

    def forward(
        self, features: torch.Tensor, indices: torch.Tensor, same_song: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Map `pack_sequences` to the logits of each frame, and the last layer of each step."""
        state = self.input(features)
        for index, (layers, dilations) in enumerate(zip(self.groups, DILATION_GROUPS, strict=True)):
            if index:
                state = self.overviews[index - 1](state, same_song)
            for layer, dilation in zip(layers.children(), dilations, strict=True):
                state = layer(state, indices[DILATIONS.index(dilation)])
        state = normalize_state(state)
        columns = self.output(state).view(-1, VOICE), self.voice_output(state).view(-1, 1)
        return torch.cat(columns, dim=1), state


class _GlobalAttention(nn.Module):
    """Self-attention over the whole song, between tokens of 3 s."""

    def __init__(self) -> None:
        super().__init__()
        self.roles = nn.Linear(_MEMBER_CHANNELS, 3 * _MEMBER_CHANNELS)
        self.out = create_zero_linear(_MEMBER_CHANNELS, _MEMBER_CHANNELS)

    def forward(self, state: torch.Tensor, same_song: torch.Tensor) -> torch.Tensor:
        tokens = state.view(-1, TOKEN_STEPS, _MEMBER_CHANNELS)
        roles = self.roles(normalize_state(tokens.mean(dim=1)))
        query, key, value = roles.view(
            1, -1, 3, _MEMBER_HEADS, _MEMBER_CHANNELS // _MEMBER_HEADS
        ).permute(2, 0, 3, 1, 4)
        combined = functional.scaled_dot_product_attention(query, key, value, same_song)
        return (tokens + self.out(combined[0].transpose(0, 1).flatten(1))[:, None]).flatten(0, 1)


_RHYTHM_CHANNELS = 32


class RhythmNetwork(nn.Module):
    """Predicts beat and downbeat activations at `RHYTHM_RATE`."""

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Sequential(
            nn.Linear(RHYTHM_FEATURE_COUNT, 2 * _RHYTHM_CHANNELS),
            nn.ReLU(),
            nn.Linear(2 * _RHYTHM_CHANNELS, _RHYTHM_CHANNELS),
        )
        self.layers = nn.ModuleList(
            DilatedResidualLayer(_RHYTHM_CHANNELS, 2 * _RHYTHM_CHANNELS) for _ in RHYTHM_DILATIONS
        )
        self.output = nn.Linear(_RHYTHM_CHANNELS, 2)
        nn.init.constant_(self.output.bias, -2)

    def forward(self, features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Map rhythm features and gather indices to the logits of a beat and of a downbeat."""
        state = self.input(features)
        for index, layer in enumerate(self.layers):
            state = layer(state, indices[index])
        return self.output(normalize_state(state))


_VOICE_BANDS = slice(4, 60)  # 170 Hz to 6.6 kHz
_VOICE_MAPS = 32
_VOICE_CHANNELS = 32
_VOICE_DILATIONS = (1, 2, 4, 8, 1, 16, 2)


class VoiceNetwork(nn.Module):
    """Detects a voice, and speech without music, from about 6 s of context.

    The ensemble also uses a melody's position in the song, and so mistakes solos for singing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.maps = nn.ModuleList(
            (
                nn.Conv2d(2, _VOICE_MAPS, 4, stride=2, padding=1),
                nn.Conv2d(_VOICE_MAPS, _VOICE_MAPS, 3, stride=(1, 2), padding=1),
                nn.Conv2d(_VOICE_MAPS, 2 * _VOICE_MAPS, 3, stride=(1, 2), padding=1),
            )
        )
        self.merge = nn.Linear(2 * _VOICE_MAPS * VOICE_BAND_GROUPS, _VOICE_CHANNELS)
        self.layers = nn.ModuleList(
            nn.Conv1d(_VOICE_CHANNELS, _VOICE_CHANNELS, 3, padding=step, dilation=step)
            for step in _VOICE_DILATIONS
        )
        self.output = nn.Linear(_VOICE_CHANNELS, 2)

    def forward(self, mel: torch.Tensor) -> torch.Tensor:
        """Map log-mel (batch, frames + 1, 64) to voice and speech logits (batch, frames / 2, 2)."""
        previous, current = mel[:, :-1, _VOICE_BANDS], mel[:, 1:, _VOICE_BANDS]
        centered = current - current.mean(dim=1, keepdim=True)
        maps = torch.stack((6 * centered, 15 * (current - previous)), dim=3).permute(0, 3, 1, 2)
        for layer in self.maps:
            maps = functional.relu(layer(maps))
        state = self.merge(maps.permute(0, 2, 3, 1).flatten(2)).transpose(1, 2)
        for layer in self.layers:
            state = state + layer(functional.relu(state))
        return self.output(normalize_state(state.transpose(1, 2)))


_FUSION_CHANNELS = 32
_FUSION_DILATIONS = (1, 2, 4, 8, 16, 32, 4, 1)


class StructureModel(nn.Module):
    """The stages of `structure-nn`. Attribute names are stored in weights files."""

    def __init__(self) -> None:
        super().__init__()
        self.members = Ensemble()
        self.rhythm = RhythmNetwork()
        self.voice = VoiceNetwork()
        self.form = FormNetwork()


class FusionModel(StructureModel):
    def __init__(self) -> None:
        super().__init__()
        self.listeners = ListenerNetwork()


class ListenerNetwork(nn.Module):
    """Maps `compute_skip_features` (batch, 2, bins) to log likelihood ratios (batch, outputs)."""

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Conv1d(2, _FUSION_CHANNELS, 4 * STRIDE + 1, STRIDE, 2 * STRIDE)
        self.layers = nn.ModuleList(
            nn.Conv1d(_FUSION_CHANNELS, _FUSION_CHANNELS, 3, padding=step, dilation=step)
            for step in _FUSION_DILATIONS
        )
        self.output = nn.Conv1d(_FUSION_CHANNELS, 1, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        state = self.input(features)
        for layer in self.layers:
            state = state + layer(functional.relu(state))
        return self.output(functional.relu(state))[:, 0]
