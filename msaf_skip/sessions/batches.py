"""Sessions of equal length as rectangular arrays, and the part of them that a model may read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from msaf_skip.sessions.spotify_history import GAP_MINUTES, SKIP_SECONDS
from msaf_skip.util.types import Array

NO_TRACK_KEY = 0
MISSING_CODE = -1


@dataclass(frozen=True)
class InputSchema:
    """The inputs that a log provides or a model requires. The field names are a stored format.

    Attributes
    ----------
    columns : sequence of str
        Keys of `columns.COLUMNS`.
    track_ids : bool
        Whether plays have track ids.
    track_columns : sequence of str
        Columns of the track feature file.
    gap_minutes, skip_seconds : float
        Arguments of `read_export`, which must be the same in training and prediction.
    """

    columns: Sequence[str]
    track_ids: bool
    track_columns: Sequence[str] = ()
    gap_minutes: float = GAP_MINUTES
    skip_seconds: float = SKIP_SECONDS


@dataclass(frozen=True)
class Observation:
    """The data available at prediction time. Features read only this, so labels cannot leak.

    Attributes
    ----------
    history : dict of array, shape (sessions, history_length)
        Each column of the log. A missing value is NaN.
    track_keys : array or None, shape (sessions, session_length)
        The 64-bit hash of each track id, or `NO_TRACK_KEY`.
    """

    history: dict[str, Array]
    track_keys: Array | None
    session_length: int

    @property
    def history_length(self) -> int:
        return self.history["skip_2"].shape[1]

    @property
    def target_shape(self) -> tuple[int, int]:
        """The number of sessions, and of upcoming plays in each."""
        return len(self.history["skip_2"]), self.session_length - self.history_length

    def select_targets(self, targets: slice) -> Observation:
        """Return the same history, followed by a slice of the upcoming plays."""
        upcoming_indices = np.arange(self.history_length, self.session_length)[targets]
        indices = np.r_[: self.history_length, upcoming_indices]
        track_keys = None if self.track_keys is None else self.track_keys[:, indices]
        return Observation(self.history, track_keys, len(indices))


@dataclass(frozen=True)
class SessionBatch:
    """Sessions of equal length. The plays after the first `history_length` are the targets.

    Attributes
    ----------
    session_indices : array, shape (sessions,)
        Each session's rank in a pseudo-random order of the log. Modulo k, it gives k folds.
    codes : dict of array, shape (sessions, session_length)
        The int8 codes of each column.
    """

    session_indices: Array
    codes: dict[str, Array]
    track_keys: Array | None
    history_length: int

    @property
    def session_length(self) -> int:
        return self.codes["skip_2"].shape[1]

    @property
    def observation(self) -> Observation:
        history = {
            name: decode_column(codes[:, : self.history_length])
            for name, codes in self.codes.items()
        }
        return Observation(history, self.track_keys, self.session_length)

    @property
    def labels(self) -> Array:
        return self.codes["skip_2"][:, self.history_length :]

    def select_sessions(self, mask: Array) -> SessionBatch:
        codes = {name: values[mask] for name, values in self.codes.items()}
        track_keys = None if self.track_keys is None else self.track_keys[mask]
        return SessionBatch(self.session_indices[mask], codes, track_keys, self.history_length)


@dataclass(frozen=True)
class FoldSubset:
    """The sessions of one fold or, with `complement`, of all other folds. It can be re-iterated.

    `reindex` makes the session indices contiguous, so that the subset can be split into folds too.
    """

    batches: Iterable[SessionBatch]
    fold_count: int
    fold: int = 0
    complement: bool = False
    reindex: bool = False

    def __iter__(self) -> Iterator[SessionBatch]:
        for batch in self.batches:
            is_in_fold = batch.session_indices % self.fold_count == self.fold
            subset = batch.select_sessions(is_in_fold != self.complement)
            if self.reindex:
                quotients, folds = np.divmod(subset.session_indices, self.fold_count)
                without_fold = subset.session_indices - quotients - (folds > self.fold)
                indices = without_fold if self.complement else quotients
                subset = replace(subset, session_indices=indices)
            if len(subset.session_indices):
                yield subset


def decode_column(codes: Array) -> Array:
    """Convert int8 codes to float32, with NaN for `MISSING_CODE`."""
    return np.where(codes == MISSING_CODE, np.float32(np.nan), codes)


def average_rows(values: Array, where: Array | bool = True) -> Array:
    """Return the mean of each row as a column vector, ignoring NaN. An empty mean is NaN."""
    mask = where & ~np.isnan(values)
    # A product with ones is several times as fast as a sum over a short axis.
    ones = np.ones((values.shape[-1], 1), np.float32)
    with np.errstate(invalid="ignore"):
        return (np.where(mask, values, np.float32(0)) @ ones) / (mask @ ones)


def stack_features(features: dict[str, Array], shape: tuple[int, int]) -> Array:
    """Return a column per feature, and a row for each session's first `shape[1]` targets."""
    matrix = np.empty((len(features), *shape), np.float32)
    for column, values in zip(matrix, features.values(), strict=True):
        column[:] = np.atleast_2d(values)[:, : shape[1]]
    return matrix.reshape(len(features), -1).T
