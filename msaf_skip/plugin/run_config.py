"""The algorithm ids and settings of one MSAF call."""

import inspect
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from msaf_skip.annotations.text_exports import Json
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.run import build_provenance
from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.plugin.host import SIDECAR_KEYS, find_segmenter_class, load_msaf
from msaf_skip.util.files import is_directory

logger = logging.getLogger("msaf_skip")

# The paper's features, whatever the installed release's default is.
_FEATURE_DEFAULTS = {"feature": "pcp", "annot_beats": False, "framesync": False}
# Since MSAF 0.3, a config has these keys if multibeat or barwise features are selected.
_SYNC_KEYS = {"multibeat", "frames_per_beat", "barwise", "frames_per_bar"}
# These do not affect the sections, or are identified by a hash.
_UNTRACKED_OPTIONS = {"device", "weights", "include_activations", "include_embeddings"}
_CALL_KEYS = {"hier", "level"}


@dataclass(frozen=True)
class RunConfig:
    """What to run. `config` is the caller's settings merged over `defaults`."""

    boundaries_id: str
    labels_id: str | None
    annotator_id: int
    config: dict[str, Any]
    defaults: dict[str, Any]
    explicit_keys: frozenset[str]
    """The keys of `config` that the caller passed, or that are arguments of the call."""

    @classmethod
    def from_ids(
        cls,
        boundaries_id: str,
        labels_id: str | None,
        config: Mapping[str, Any] | None,
        annotator_id: int = 0,
        hier: bool = False,
        **feature_arguments: Any,
    ) -> RunConfig:
        """Parse MSAF's arguments. `feature_arguments` are `feature`, `framesync` and the like."""
        has_our_id = boundaries_id in DETECTORS or labels_id in DETECTORS
        if has_our_id:  # MSAF saves and scores estimations under any other id, registered or not
            validate_ids(boundaries_id, labels_id)
        explicit = feature_arguments | dict(config or {})
        explicit.pop("features", None)
        sync_arguments = {key: explicit.pop(key) for key in list_sync_options() if key in explicit}
        settings = get_default_config(
            boundaries_id, labels_id, explicit.get("framesync", False), **sync_arguments
        )
        defaults = {key: value for key, value in settings.items() if key not in _SYNC_KEYS}
        settings |= explicit | {"hier": bool(hier or explicit.get("hier"))}
        if has_our_id:
            settings |= {
                key: _resolve_path(key, settings[key]) for key in ("weights", *SIDECAR_KEYS)
            }
            known_keys = defaults.keys() | _CALL_KEYS | _SYNC_KEYS
            if unknown_keys := sorted(settings.keys() - known_keys, key=str):
                logger.warning("no algorithm of this run reads the config keys %s", unknown_keys)
        explicit_keys = frozenset(explicit.keys() | (settings.keys() & _SYNC_KEYS))
        return cls(boundaries_id, labels_id, annotator_id, settings, defaults, explicit_keys)

    @property
    def hier(self) -> bool:
        return self.config["hier"]

    @property
    def level(self) -> str:
        """The reference level to score against, unless an algorithm has a setting of that name."""
        return "structural" if "level" in self.defaults else self.config.get("level", "structural")

    @property
    def our_ids(self) -> list[str]:
        return [name for name in self._ids if name in DETECTORS]

    @property
    def required_inputs(self) -> set[str]:
        """The attributes of a `Track` that our detectors of this run read."""
        return {kind for name in self.our_ids for kind in DETECTORS[name].needs}

    @property
    def uses_features(self) -> bool:
        """Whether the run includes one of MSAF's own algorithms."""
        return any(name not in DETECTORS and name != "gt" for name in self._ids)

    def list_stored_keys(self) -> list[str]:
        """Return the keys of `config` to save. With our ids, only `identity` has unknown ones."""
        known_keys = {*self.defaults, *_SYNC_KEYS, "hier"}
        return [key for key in self.config if key in known_keys or not self.our_ids]

    def get_options(self, algorithm: str) -> DetectorOptions:
        """Return the options of one of `our_ids`. A weights file applies to the first network."""
        names = asdict(DetectorOptions()).keys() & self.config
        options = DetectorOptions(**{name: self.config[name] for name in names})
        networks = [name for name in self.our_ids if DETECTORS[name].trained]
        if not (options.weights and is_directory(options.weights)):
            networks = networks[:1]
        return options if algorithm in networks or not networks else replace(options, weights=None)

    @cached_property
    def provenance(self) -> dict[str, str]:
        """The code version and the weights. A second network's keys start with ``labels_``."""
        record: dict[str, str] = {}
        for name in self.our_ids:
            prefix = "labels_" if "weights_sha256" in record else ""
            record |= {
                prefix + key if key != "msaf_skip_version" else key: value
                for key, value in build_provenance(name, self.get_options(name)).items()
            }
        return record

    @cached_property
    def identity(self) -> Json:
        """The key that distinguishes this run's estimations from all others.

        With our ids, it has only the settings that differ from their defaults, so that adding an
        option invalidates nothing. Otherwise it has all, since `.msafrc` can change the defaults.
        """
        ignored = _CALL_KEYS - self.defaults.keys()
        if self.our_ids:
            ignored |= _UNTRACKED_OPTIONS
            if not self.uses_features:
                ignored |= _FEATURE_DEFAULTS.keys() | _SYNC_KEYS
        defaults = to_json_value(self.defaults if self.our_ids else {})
        settings = {
            key: value
            for key, value in to_json_value(self.config).items()
            if key not in ignored and value != defaults.get(key)
        }
        if self.boundaries_id == "gt" and self.our_ids:
            settings["annotator_id"] = to_json_value(self.annotator_id)
        return {
            "boundaries_id": self.boundaries_id,
            "labels_id": self.labels_id,
            "hier": self.hier,
            "weights": [value for key, value in self.provenance.items() if "sha256" in key],
            "settings": settings,
        }

    @property
    def _ids(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.boundaries_id, self.labels_id))))

    def __str__(self) -> str:
        return " + ".join(self._ids)


def list_registered_ids() -> tuple[list[str], list[str]]:
    """Return the boundary ids and the label ids: MSAF's, ours and those of other packages."""
    msaf = load_msaf()
    return msaf.get_all_boundary_algorithms(), msaf.get_all_label_algorithms()


def validate_ids(boundaries_id: str, labels_id: str | None) -> None:
    boundary_ids, label_ids = list_registered_ids()
    if _resolve_alias(boundaries_id) not in ("gt", *boundary_ids):
        raise make_invalid_choice_error("boundaries_id", boundaries_id, ["gt", *boundary_ids])
    if _resolve_alias(labels_id) not in (None, *label_ids):
        raise make_invalid_choice_error("labels_id", labels_id, label_ids)


def list_sync_options() -> list[str]:
    """Return which of `multibeat` and `barwise` the installed release has."""
    parameters = inspect.signature(load_msaf().io.get_configuration).parameters
    return [name for name in ("multibeat", "barwise") if name in parameters]


def get_default_config(
    boundaries_id: str, labels_id: str | None, framesync: bool = False, **sync_arguments: Any
) -> dict[str, Any]:
    """Return both algorithms' default settings, which may depend on `multibeat` and `barwise`.

    Unlike MSAF's `get_configuration`, this accepts shared settings and unregistered ids.
    """
    msaf = load_msaf()

    def get_config(*ids: str | None) -> dict[str, Any]:
        return msaf.io.get_configuration.upstream("pcp", False, framesync, *ids, **sync_arguments)

    config = get_config(boundaries_id if find_segmenter_class(msaf, boundaries_id) else "gt", None)
    if config.get("barwise"):  # A boundary algorithm may select it by default
        sync_arguments["barwise"] = True
    if find_segmenter_class(msaf, labels_id):
        config |= get_config("gt", labels_id)
    return config | _FEATURE_DEFAULTS


def to_json_value(value: Any) -> Any:
    """Convert any config value to strict JSON."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, load_msaf().base.MetaFeatures):  # A class of custom features
        return value.get_id()
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else str(value)


def _resolve_alias(algorithm: str | None) -> str | None:
    return getattr(find_segmenter_class(load_msaf(), algorithm), "algo_id", algorithm)


def _resolve_path(key: str, path: object) -> Path | None:
    # A path is part of a run's identity, which must not depend on the working directory.
    if not isinstance(path, str | os.PathLike | None):
        raise MsafSkipError(f"config[{key!r}] must be a path, not {type(path).__name__}")
    return None if path is None else Path(path).resolve()
