"""Detection of train/test leakage: one song in two splits, by its id or by its audio."""

import base64
import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from msaf_skip.audio.decode import SAMPLE_RATE, decode_mono_blocks
from msaf_skip.datasets.layout import Track, parse_song_id
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.util.cache import get_cache_path, hash_code, load_or_compute_json
from msaf_skip.util.files import PathLike, get_status, hash_file
from msaf_skip.util.parallel import map_batch
from msaf_skip.util.text import normalize_name

_MAX_CONFLICTS_SHOWN = 10

# Weights files store fingerprints, so a change to these values invalidates theirs.
_EXCERPT_SAMPLES = 51 * SAMPLE_RATE
_WINDOW_COUNT = 17
_FFT_SIZE = 2048
_BAND_EDGES = np.round(np.geomspace(150, 3500, 18) * _FFT_SIZE / SAMPLE_RATE).astype(int)
_TIE_TOLERANCE = 1e-3
_MAX_TIE_FRACTION = 0.4
_MAX_HAMMING_DISTANCE = 56  # Of 256 bits. Unrelated recordings differ in about half.


def fingerprint_audio(path: PathLike) -> str:
    """Return a 256-bit perceptual hash of a recording's first 51 s, as 44 base64 characters.

    Each bit is the sign of a difference of log energies across adjacent time windows and
    frequency bands (Haitsma and Kalker, 2002). Tags, codec, sample rate and gain change few
    bits, so compare fingerprints with `match_fingerprint`. Trimming the start changes many.
    """
    samples = np.zeros(0, np.float32)
    for block in decode_mono_blocks(path):
        samples = np.concatenate([samples, block])[:_EXCERPT_SAMPLES]
        if len(samples) == _EXCERPT_SAMPLES:
            break
    window_length = max(len(samples) // _WINDOW_COUNT, _FFT_SIZE)
    windows = np.resize(samples, (_WINDOW_COUNT, window_length))
    frames = np.lib.stride_tricks.sliding_window_view(windows, _FFT_SIZE, axis=1)
    tapered = frames[:, :: _FFT_SIZE // 2] * np.hanning(_FFT_SIZE).astype(np.float32)
    power = np.square(np.abs(np.fft.rfft(tapered)), dtype=float).mean(axis=1)
    energies = np.add.reduceat(power, _BAND_EDGES, axis=1)[:, :-1]
    log_energies = np.log(energies + 1e-5 * energies.mean() + 1e-30)
    differences = np.diff(np.diff(log_energies, axis=0), axis=1).ravel()
    if np.mean(np.abs(differences) < _TIE_TOLERANCE) > _MAX_TIE_FRACTION:
        # Silence or a steady tone. All such files would match, so require equal samples.
        return base64.b64encode(hashlib.sha256(samples.tobytes()).digest()).decode()
    return base64.b64encode(np.packbits(differences >= _TIE_TOLERANCE).tobytes()).decode()


def fingerprint_track(track: Track) -> str | None:
    """Return `fingerprint_audio` of a track, or None if it has no audio that can be decoded."""
    try:
        return fingerprint_audio(track.audio) if track.audio else None
    except MsafSkipError:
        return None


def fingerprint_tracks(
    tracks: Sequence[Track], cache_directory: Path, n_jobs: int = -1
) -> list[str | None]:
    """Return `fingerprint_track` of each track, computed in parallel and cached by content."""
    load = partial(_load_or_compute_fingerprint, cache_directory=cache_directory)
    return map_batch(load, tracks, title="Fingerprinting", n_jobs=n_jobs)


def match_fingerprint(fingerprint: str | None, candidates: Iterable[str]) -> bool:
    """Return whether one of `candidates` is the fingerprint of the same recording."""
    if fingerprint is None:
        return False
    bits = _parse_fingerprint(fingerprint)
    return any(
        (bits ^ _parse_fingerprint(candidate)).bit_count() <= _MAX_HAMMING_DISTANCE
        for candidate in candidates
    )


def find_training_overlap(
    song_ids: Iterable[str], tracks: Sequence[Track], audio_fingerprints: Collection[str] = ()
) -> list[Track]:
    """Return the `tracks` that match a model card's `song_ids` or its `audio_fingerprints`."""
    song_keys = set(map(normalize_name, song_ids))
    return [
        track
        for track in tracks
        if _get_song_key(track) in song_keys
        or (audio_fingerprints and match_fingerprint(fingerprint_track(track), audio_fingerprints))
    ]


def check_roles_disjoint(roles: Mapping[str, Sequence[Track]]) -> None:
    """Raise if two roles, such as training and validation, share a song id or an audio file."""
    entries = [(role, track) for role, tracks in roles.items() for track in tracks]
    _check_keys_disjoint(
        entries,
        [_get_song_key(track) for _, track in entries],
        "Remove it from one or, if they are different songs, give one set's ids a prefix",
    )
    _check_keys_disjoint(
        entries, _hash_audio_files(entries), "Their audio files are identical, so remove one"
    )


def group_tracks_by_song(tracks: Sequence[Track]) -> list[str]:
    """Return a song id for each track, the same for a song's takes and for copies of its audio."""
    from scipy.cluster.hierarchy import DisjointSet

    song_keys = list(map(_get_song_key, tracks))
    groups = DisjointSet(song_keys)
    digests = _hash_audio_files(list(zip(song_keys, tracks, strict=True)))
    song_key_by_digest: dict[str, str] = {}
    for song_key, digest in zip(song_keys, digests, strict=True):
        if digest:
            groups.merge(song_key, song_key_by_digest.setdefault(digest, song_key))
    group_ids: dict[str, str] = {}
    for song_id in sorted(parse_song_id(track.id) for track in tracks):
        group_ids.setdefault(groups[normalize_name(song_id)], song_id)
    return [group_ids[groups[song_key]] for song_key in song_keys]


def _load_or_compute_fingerprint(track: Track, cache_directory: Path) -> str | None:
    path = None
    with suppress(MsafSkipError):  # An unreadable file has no fingerprint to cache
        if track.audio:
            cache_key = "fingerprint", hash_file(track.audio), hash_code("audio", "datasets")
            path = get_cache_path(cache_directory, cache_key, ".json")
    return load_or_compute_json(path, partial(fingerprint_track, track))


@lru_cache(maxsize=1 << 16)
def _parse_fingerprint(fingerprint: str) -> int:
    return int.from_bytes(base64.b64decode(fingerprint))


def _get_song_key(track: Track) -> str:
    return normalize_name(parse_song_id(track.id))


def _hash_audio_files(entries: Sequence[tuple[str, Track]]) -> list[str | None]:
    """Hash each (group, track) whose audio has the size of another group's. The rest get None.

    Files of a unique size are not read, since the audio may be hundreds of gigabytes.
    """
    statuses = [track.audio and get_status(track.audio) for _, track in entries]
    sizes = [status.st_size if status else 0 for status in statuses]
    pairs = {(size, group) for size, (group, _) in zip(sizes, entries, strict=True)}
    group_counts = Counter(size for size, _ in pairs)
    return [
        hash_file(track.audio) if track.audio and size and group_counts[size] > 1 else None
        for size, (_, track) in zip(sizes, entries, strict=True)
    ]


def _check_keys_disjoint(
    entries: Sequence[tuple[str, Track]], keys: Sequence[str | None], advice: str
) -> None:
    first_entries: dict[str | None, tuple[str, Track]] = {}
    conflicts = []
    for key, (role, track) in zip(keys, entries, strict=True):
        first_role, first_track = first_entries.setdefault(key, (role, track))
        if key and first_role != role:
            conflicts.append(
                f"{first_track.root / first_track.id} as {first_role} and {track.id} as {role}"
            )
    if conflicts:
        listed = format_truncated_list(conflicts, _MAX_CONFLICTS_SHOWN, "; ")
        raise MsafSkipError(f"a song is in two roles: {listed}. {advice}")
