"""The systems under test, which are the table's rows, and the syntax that specifies them.

A spec is ``[NAME=]ID[+LABELLER][,SETTING=VALUE...][@WEIGHTS]`` or
``[NAME=]package.module:function``.
"""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.leakage import find_training_overlap, match_fingerprint
from msaf_skip.detectors.external import UserFunction, call_function, import_function
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.weights import ModelCard, open_weights
from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.evaluation.estimates import (
    DETECTOR_LIBRARIES,
    MSAF_LIBRARIES,
    TrackInputs,
    get_library_versions,
)
from msaf_skip.evaluation.significance import HUMAN
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.cache import hash_code
from msaf_skip.util.files import PathLike, get_status, hash_file, is_file

UNTRAINED = "nothing"
UNSTATED = "not stated"
RETRAINED_NOTICE = "Not the authors' weights."

# The training data of MSAF's own algorithms. Not every release has all of them.
_MSAF_TRAINING_DATA = {
    **dict.fromkeys("cbm cc cnmf fmc2d foote scluster sf siplca vmo".split(), UNTRAINED),
    "olda": "MSAF's projection, fitted to the Beatles (TUT annotations)",
    "cnn": "MSAF's weights, from SALAMI, Harmonix, Isophonics and BeatlesTUT. "
    "Their overlap with this data set is not checked",
}
_PAPER_MSAF_IDS = ("foote", "olda", "scluster", "sf")
_DETECTOR_SETTINGS = (
    "n_segments",
    "min_duration",
    "sensitivity",
    "spacing",
    "bpm",
    "beats_per_bar",
)
_NAMED_SPEC = re.compile(r"(?:([^=,@]+)=)?(.*)", re.DOTALL)
_FUNCTION_SPEC = re.compile(r"(?:[\w.]+|.*\.py):[\w.]+")
_SPEC_DIRECTORIES = re.compile(r"(?<=@).*[/\\](?=.)|^.*[/\\](?=[^/\\]+\.py:)")


@dataclass(frozen=True)
class System(ABC):
    """A source of estimates, shown in the table under `name`.

    Attributes
    ----------
    algorithm : str
        The id of a detector or an MSAF algorithm, if it has one.
    trained_on : str
        A description of the training data.
    weights, weights_sha256
        The weights of its network. `load_weights` resolves the path and sets the hash.
    song_ids, audio_fingerprints
        The training songs, from the model card.
    function_cache_key : str or None
        The caller's version of all external code and of the files that it reads. Without it, the
        estimates of external code are not cached.
    """

    name: str
    algorithm: str = ""
    trained_on: str = UNSTATED
    weights: Path | None = None
    weights_sha256: str | None = None
    device: str = "cpu"
    song_ids: Sequence[str] = field(default=(), repr=False)
    audio_fingerprints: Sequence[str] = field(default=(), repr=False)
    function_cache_key: str | None = None

    opens_audio: ClassVar[bool] = True
    runs_in_main_process: ClassVar[bool] = False

    @abstractmethod
    def estimate(self, inputs: TrackInputs) -> Segmentation:
        """Compute the estimate for one track."""

    def get_cache_key(self, inputs: TrackInputs) -> object:
        """Return, as JSON data, what `estimate` depends on besides our code and `required_inputs`.

        None disables caching.
        """
        return None

    @property
    def required_inputs(self) -> tuple[str, ...]:
        """The `Track` attributes that must be set."""
        return ()

    @property
    def network_ids(self) -> list[str]:
        """The ids of our networks that it runs."""
        return []

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def may_track_beats(self) -> bool:
        return False

    def list_missing_inputs(self, track: Track) -> list[str]:
        """Describe each input that `track` lacks."""
        return [name.replace("_", " ") for name in self.required_inputs if not getattr(track, name)]

    def list_warnings(self, tracks: Sequence[Track]) -> list[str]:
        """Describe optional inputs that match none of `tracks`."""
        return []

    def explain_missing_inputs(self, tracks: Sequence[Track]) -> str:
        """Say how many of `tracks` have the required inputs."""
        missing = [self.list_missing_inputs(track) for track in tracks]
        names = " and ".join(dict.fromkeys(name for names in missing for name in names))
        return f"it needs the {names}, which {missing.count([])} of {len(tracks)} tracks have"

    def restrict_to_track(self, track: Track) -> System:
        """Return an equivalent system for one track, which is cheap to send to a worker."""
        return replace(self, song_ids=(), audio_fingerprints=())

    def enable_hierarchy(self) -> Self:
        """Return a system that also estimates the extended level, if it can."""
        return self

    def load_weights(self, weights: PathLike | None = None, device: str = "cpu") -> Self:
        """Read the model card of its own weights, or else of `weights`, or of the shipped ones.

        Of two networks, the second always uses the shipped weights.
        """
        if not self.network_ids:
            return self
        network_id, *other_ids = self.network_ids
        loaded = open_weights(DETECTORS[network_id], self.weights or weights)
        if loaded.card.algorithm != network_id:
            raise MsafSkipError(f"{loaded.path}: these weights are for {loaded.card.algorithm}")
        cards = [loaded.card, *(open_weights(DETECTORS[name]).card for name in other_ids)]
        return replace(
            self,
            weights=loaded.path,
            weights_sha256=loaded.sha256,
            device=device,
            trained_on=_describe_training_data(loaded.card),
            song_ids=[song_id for card in cards for song_id in card.song_ids],
            audio_fingerprints=[
                fingerprint for card in cards for fingerprint in card.audio_fingerprints
            ],
        )

    def find_training_tracks(
        self, tracks: Sequence[Track], fingerprints: Mapping[str, str | None]
    ) -> set[str]:
        """Return the ids of the `tracks` that it trained on. `fingerprints` is by track id."""
        return {track.id for track in find_training_overlap(self.song_ids, tracks)} | {
            track.id
            for track in tracks
            if match_fingerprint(fingerprints.get(track.id), self.audio_fingerprints)
        }

    def _get_network_key(self) -> object:
        if not self.network_ids:
            return None
        # The shipped weights supply the stages that older files lack.
        libraries = DETECTOR_LIBRARIES + (("torch",) if self.device != "cpu" else ())
        return (
            self.weights_sha256,
            hash_code("weights"),
            self.device,
            get_library_versions(libraries),
        )

    def _get_external_key(self, inputs: TrackInputs) -> object:
        if self.function_cache_key is None:
            return None
        # External code receives the path, so its result may depend on the file's name.
        return self.function_cache_key, self.name, inputs.track.id


@dataclass(frozen=True)
class DetectorSystem(System):
    """A detector of the registry: ours, or one from an entry point."""

    options: DetectorOptions = field(default_factory=DetectorOptions)

    def estimate(self, inputs: TrackInputs) -> Segmentation:
        options = replace(self.options, weights=self.weights, device=self.device)
        return detect(inputs.song, self.algorithm, options)

    def get_cache_key(self, inputs: TrackInputs) -> object:
        versions = get_library_versions(DETECTOR_LIBRARIES)
        key = self.algorithm, asdict(self.options), self._get_network_key(), versions
        if DETECTORS[self.algorithm].added:
            external_key = self._get_external_key(inputs)
            return external_key and (external_key, key)
        return key

    @property
    def required_inputs(self) -> tuple[str, ...]:
        return DETECTORS[self.algorithm].needs

    @property
    def network_ids(self) -> list[str]:
        return [self.algorithm] if self.is_trainable else []

    @property
    def is_trainable(self) -> bool:
        return DETECTORS[self.algorithm].trained

    @property
    def may_track_beats(self) -> bool:
        return DETECTORS[self.algorithm].tracks_beats or DETECTORS[self.algorithm].added

    def enable_hierarchy(self) -> Self:
        hier = DETECTORS[self.algorithm].hierarchical
        return replace(self, options=replace(self.options, hier=hier))


@dataclass(frozen=True)
class MsafSystem(System):
    """A boundary algorithm and an optional labeller, both registered in MSAF."""

    labeller: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def estimate(self, inputs: TrackInputs) -> Segmentation:
        network = {"weights": str(self.weights), "device": self.device} if self.weights else {}
        settings = {**self.settings, **network}
        return inputs.msaf_runner.detect(self.algorithm, self.labeller, settings)

    def get_cache_key(self, inputs: TrackInputs) -> object:
        from msaf_skip.plugin.runner import get_run_version

        values = self.settings.values()
        key = {
            "ids": self._ids,
            "settings": dict(self.settings),
            "files": [hash_file(value) for value in values if is_file(str(value))],
            "beats": self.settings.get("annot_beats") and inputs.hash_input("reference"),
            "network": self._get_network_key(),
            "msaf": get_run_version(self.algorithm, self.labeller),
            "libraries": get_library_versions(MSAF_LIBRARIES),
        }
        builtin_ids = {name for name, detector in DETECTORS.items() if not detector.added}
        if builtin_ids.union(_MSAF_TRAINING_DATA).issuperset(self._ids):
            return key
        external_key = self._get_external_key(inputs)
        return external_key and (external_key, key)

    @property
    def required_inputs(self) -> tuple[str, ...]:
        detectors = [DETECTORS[name] for name in self._ids if name in DETECTORS]
        names = (name for detector in detectors for name in detector.needs)
        return tuple(dict.fromkeys(("audio", *names)))

    @property
    def network_ids(self) -> list[str]:
        return [name for name in self._ids if name in DETECTORS and DETECTORS[name].trained]

    @property
    def may_track_beats(self) -> bool:
        return self.algorithm in DETECTORS and DETECTORS[self.algorithm].tracks_beats

    @property
    def _ids(self) -> list[str]:
        return [self.algorithm, self.labeller] if self.labeller else [self.algorithm]


@dataclass(frozen=True)
class FunctionSystem(System):
    """A user's function of an audio file's path."""

    function: UserFunction = field(kw_only=True)

    # It may hold a model or a GPU context, which workers could not share.
    runs_in_main_process: ClassVar[bool] = True

    def estimate(self, inputs: TrackInputs) -> Segmentation:
        assert inputs.track.audio
        return call_function(self.function, self.name, inputs.track.audio, inputs.song.duration)

    def get_cache_key(self, inputs: TrackInputs) -> object:
        return self._get_external_key(inputs)

    @property
    def required_inputs(self) -> tuple[str, ...]:
        return ("audio",)

    @property
    def may_track_beats(self) -> bool:
        return True


@dataclass(frozen=True)
class HumanSystem(System):
    """The other annotator. `annotations` is by track id."""

    name: str = HUMAN
    trained_on: str = "nothing: it is the other annotator"
    annotations: Mapping[str, Segmentation] = field(default_factory=dict)

    opens_audio: ClassVar[bool] = False

    def estimate(self, inputs: TrackInputs) -> Segmentation:
        return self.annotations[inputs.track.id]

    def list_missing_inputs(self, track: Track) -> list[str]:
        return [] if track.id in self.annotations else ["second annotator"]

    def restrict_to_track(self, track: Track) -> System:
        return replace(self, annotations={track.id: self.annotations[track.id]})


Spec = str | UserFunction | System
Specs = Spec | Sequence[Spec] | Mapping[str, Spec]


def list_default_systems() -> list[System]:
    """Return the paper's systems in its order, followed by our other detectors."""
    return parse_systems(["baseline", *_PAPER_MSAF_IDS, *DETECTORS])


def parse_systems(specs: Specs) -> list[System]:
    """Return a system for each distinct spec. The keys of a mapping are their names."""
    if isinstance(specs, str | System) or callable(specs):
        specs = [specs]
    if isinstance(specs, Mapping):
        systems = [replace(_parse_spec(spec), name=str(name)) for name, spec in specs.items()]
    else:
        distinct = [spec for index, spec in enumerate(specs) if spec not in specs[:index]]
        systems = _shorten_names(list(map(_parse_spec, distinct)))
    check_names_distinct(systems)
    return systems


def check_names_distinct(systems: Sequence[System]) -> None:
    for name, count in Counter(system.name for system in systems).items():
        if count > 1:
            raise MsafSkipError(f"{count} rows are called {name!r}; give each a distinct name")
    for system in systems:
        if (system.name == HUMAN) != isinstance(system, HumanSystem):
            raise MsafSkipError(
                f"row {system.name!r}: the other annotator's row, and no other, is called {HUMAN!r}"
            )


def _parse_spec(spec: Spec) -> System:
    if isinstance(spec, System):
        return spec
    if callable(spec):
        wrapped = getattr(spec, "func", spec)  # A partial has no __name__
        return FunctionSystem(getattr(wrapped, "__name__", type(wrapped).__name__), function=spec)
    if not isinstance(spec, str):
        raise MsafSkipError(f"algorithms must contain ids or functions, got {spec!r:.60}")
    name, text = _NAMED_SPEC.split(spec.strip(), maxsplit=1)[1:3]
    name, text = (name or text).strip(), text.strip()
    if _FUNCTION_SPEC.fullmatch(text):
        return FunctionSystem(name, function=import_function(text))
    if text == HUMAN:
        return HumanSystem(name)
    configuration, _, weights = text.partition("@")
    ids, *assignments = (part.strip() for part in configuration.split(","))
    algorithm, _, labeller = ids.partition("+")
    settings = dict(_parse_setting(assignment, spec) for assignment in assignments)
    if algorithm in DETECTORS and not labeller:
        system = _make_detector_system(name, algorithm, settings)
    else:
        system = _make_msaf_system(name, algorithm, labeller or None, settings)
    if not weights:
        return system
    if not system.network_ids:
        raise MsafSkipError(f"{weights}: {ids} takes no weights")
    if not get_status(path := Path(weights).expanduser()):
        raise MsafSkipError(f"{weights}: no such file of weights")
    return replace(system, weights=path)


def _parse_setting(assignment: str, spec: str) -> tuple[str, Any]:
    key, separator, value = (part.strip() for part in assignment.partition("="))
    if not (key and separator):
        raise MsafSkipError(f"{spec}: expected SETTING=VALUE after the comma, got {assignment!r}")
    with suppress(ValueError):  # Anything but a JSON literal is a string
        return key, json.loads(value.lower().replace("none", "null"))
    return key, value


def _make_detector_system(name: str, algorithm: str, settings: Mapping[str, Any]) -> System:
    for key in settings.keys() - set(_DETECTOR_SETTINGS):
        raise make_invalid_choice_error(f"setting of {algorithm}", key, _DETECTOR_SETTINGS)
    trained_on = UNSTATED if DETECTORS[algorithm].added else UNTRAINED
    return DetectorSystem(name, algorithm, trained_on, options=DetectorOptions(**settings))


def _make_msaf_system(
    name: str, algorithm: str, labeller: str | None, settings: Mapping[str, Any]
) -> System:
    # Every release has the paper's ids, so they can be accepted without importing MSAF.
    if labeller or settings or algorithm not in _PAPER_MSAF_IDS:
        from msaf_skip.plugin.host import get_msaf_version
        from msaf_skip.plugin.run_config import list_registered_ids
        from msaf_skip.plugin.runner import validate_run

        boundary_ids, label_ids = list_registered_ids()
        if algorithm in _MSAF_TRAINING_DATA.keys() - {*boundary_ids, *label_ids}:
            raise MsafSkipError(
                f"algorithm {algorithm!r} is not in MSAF {get_msaf_version()}; upgrade MSAF"
            )
        if algorithm not in boundary_ids:
            raise make_invalid_choice_error("algorithm", algorithm, [*boundary_ids, HUMAN])
        validate_run(algorithm, labeller, settings)
    trained_on = _MSAF_TRAINING_DATA.get(algorithm, UNSTATED)
    return MsafSystem(name, algorithm, trained_on, labeller=labeller, settings=settings)


def _shorten_names(systems: Sequence[System]) -> list[System]:
    """Remove directories from the names, unless they are all that distinguishes two systems."""
    names = [_SPEC_DIRECTORIES.sub("", system.name) for system in systems]
    return [
        replace(system, name=name) if names.count(name) == 1 else system
        for system, name in zip(systems, names, strict=True)
    ]


def _describe_training_data(card: ModelCard) -> str:
    description = card.trained_on.removeprefix(RETRAINED_NOTICE).strip(". ")
    return f"{RETRAINED_NOTICE} {description}. Licence: {card.licence}"
