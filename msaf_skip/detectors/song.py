"""`Song`: the input of a detector."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msaf_skip.audio.decode import (
    AudioBuffer,
    convert_array_blocks,
    decode_mono_blocks,
    sum_block_durations,
)
from msaf_skip.audio.spectra import Spectra, compute_spectra
from msaf_skip.audio.track_splitting import Piece, Recording, split_recording
from msaf_skip.datasets.layout import (
    Track,
    find_first_existing,
    list_analysis_candidates,
    list_skip_profile_candidates,
)
from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.catalogue import is_catalogue
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile, count_bins
from msaf_skip.skips.profile import CatalogueEntry, ProfileSource, read_profile
from msaf_skip.util.types import Array


@dataclass(eq=False)
class Song:
    """The inputs of one song, each loaded on first use and only once.

    Attributes
    ----------
    audio : path, AudioBuffer, ndarray or None
    sr : float or None
        The sample rate of an array, in Hz.
    skip_profile, analysis : path or None
        By default, each is looked up beside the audio or in its data set when a detector needs it.
    known_duration : float or None
        The duration in seconds, if it is known without decoding the audio.
    """

    audio: Path | AudioBuffer | Array | None = None
    sr: float | None = None
    skip_profile: ProfileSource | SkipProfile | None = None
    analysis: Path | None = None
    known_duration: float | None = field(default=None, kw_only=True)

    @classmethod
    def from_track(cls, track: Track, *, known_duration: float | None = None) -> Song:
        return cls(
            track.audio, None, track.skip_profile, track.analysis, known_duration=known_duration
        )

    @classmethod
    def from_spectra(
        cls, spectra: Spectra, skip_profile: ProfileSource | SkipProfile | None = None
    ) -> Song:
        """Return a song of precomputed spectra, which is not split, trimmed or aligned.

        A detector's result therefore differs slightly from its result for the audio.
        """
        song = cls(skip_profile=skip_profile, known_duration=spectra.duration)
        song.spectra, song.recording = spectra, Recording.from_spectra(spectra)
        return song

    @property
    def path(self) -> Path | None:
        """The audio file or, without one, the file of the skip profile or the analysis."""
        files = (self.audio, self.skip_profile, self.analysis)
        return next((Path(str(file)) for file in files if isinstance(file, ProfileSource)), None)

    @property
    def name(self) -> str:
        """The song's name in messages."""
        return str(self.audio if isinstance(self.audio, AudioBuffer) else self.path or "the input")

    @cached_property
    def spectra(self) -> Spectra:
        """The spectra of the whole audio."""
        spectra = compute_spectra(self._decode_blocks())
        self.known_duration = spectra.duration
        return spectra

    @cached_property
    def recording(self) -> Recording:
        """The audio, split into its pieces of music."""
        recording = split_recording(self._decode_blocks())
        self.known_duration = recording.duration
        return recording

    @cached_property
    def duration(self) -> float:
        """The duration in seconds of the audio or, without audio, of the skip profile."""
        if self.known_duration is not None:
            return self.known_duration
        if self.audio is None and self.skip_profile is not None:
            return self.profile.duration
        return sum_block_durations(self._decode_blocks())

    @cached_property
    def profile(self) -> SkipProfile:
        """The skip profile, padded or truncated to the duration of the audio if there is any."""
        source = self.skip_profile or self._find_file("skip_profile", list_skip_profile_candidates)
        if isinstance(source, Path) and isinstance(self.audio, Path) and is_catalogue(source):
            source = CatalogueEntry(source, self.audio.stem)
        profile = source if isinstance(source, SkipProfile) else read_profile(source)
        if self.audio is None and self.known_duration is None:
            return profile
        return profile.fitted_to(
            self.duration, str(source) if isinstance(source, ProfileSource) else self.name
        )

    @property
    def analysis_path(self) -> Path:
        return self.analysis or self._find_file("analysis", list_analysis_candidates)

    def select_piece(self, piece: Piece, needs: Collection[str]) -> Song:
        """Return `piece` as a song, with its slice of the skip profile if that is in `needs`."""
        if "skip_profile" not in needs:
            return Song.from_spectra(piece.spectra)
        first_bin = max(round(piece.start * BIN_RATE), 0)
        bins = slice(first_bin, first_bin + count_bins(piece.spectra.duration))
        skips, listeners = self.profile.skips, self.profile.listeners
        profile = SkipProfile(skips[bins], None if listeners is None else listeners[bins])
        return Song.from_spectra(piece.spectra, profile)

    def _find_file[Source: ProfileSource](
        self, parameter: str, list_candidates: Callable[[Path], Sequence[Source]]
    ) -> Source:
        problem = f"{self.name}: no {parameter.replace('_', ' ')}"
        if not isinstance(self.audio, Path):
            raise MsafSkipError(f"{problem}; pass {parameter}=")
        candidates = list_candidates(self.audio)
        if source := find_first_existing(candidates):
            return source
        raise MsafSkipError(f"{problem} at {' or '.join(map(str, candidates))}")

    def _decode_blocks(self) -> Iterator[Array]:
        if self.audio is None:
            raise MsafSkipError(f"{self.name}: this algorithm needs the song's audio")
        if isinstance(self.audio, Path | AudioBuffer):
            return decode_mono_blocks(self.audio)
        return convert_array_blocks(self.audio, self.sr)
