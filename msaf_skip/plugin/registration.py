"""Our detectors as algorithms of MSAF.

MSAF 1.0 registers subclasses of `SegmenterInterface`. Earlier releases list modules instead.
"""

import sys
from dataclasses import asdict
from operator import attrgetter
from types import ModuleType
from typing import Any

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DETECTORS, Detector
from msaf_skip.plugin.host import SIDECAR_KEYS, has_class_registry

# MSAF passes the first as an argument, and cannot return the outputs of the others.
_EXCLUDED_OPTIONS = ("hier", "include_activations", "include_embeddings")


def register_detectors(msaf: ModuleType) -> None:
    """Add every detector to MSAF's registry, or replace its entry."""
    register = _register_class if has_class_registry(msaf) else _register_module
    defaults = asdict(DetectorOptions()) | dict.fromkeys(SIDECAR_KEYS)
    for detector in DETECTORS.values():
        config = {key: value for key, value in defaults.items() if key not in _EXCLUDED_OPTIONS}
        register(msaf, detector, config)


def _register_class(msaf: ModuleType, detector: Detector, config: dict[str, Any]) -> None:
    interface = msaf.algorithms.interface
    mixins = [interface.BoundaryMixin]
    if detector.labels:
        mixins.append(interface.LabelMixin)
    if detector.hierarchical:
        mixins.append(interface.HierarchicalMixin)
    # Defining a class with an `algo_id` registers it.
    _build_segmenter_class(msaf, detector.id, *mixins, algo_id=detector.id, default_config=config)


def _register_module(msaf: ModuleType, detector: Detector, config: dict[str, Any]) -> None:
    module = ModuleType(f"msaf.algorithms.{detector.id}")
    vars(module).update(
        algo_id=detector.id,
        is_boundary_type=True,
        is_label_type=detector.labels,
        config=config,
        Segmenter=_build_segmenter_class(msaf, detector.id),
    )
    sys.modules[module.__name__] = module
    setattr(msaf.algorithms, detector.id, module)
    if detector.id not in msaf.algorithms.__all__:
        msaf.algorithms.__all__.append(detector.id)
    # These two look an id up with eval(), which parses a hyphen as a minus.
    for caller in (msaf.run, msaf.input_output):
        caller.eval = lambda name: attrgetter(name.removeprefix("msaf."))(msaf)


def _build_segmenter_class(
    msaf: ModuleType, algorithm: str, *mixins: type, **attributes: Any
) -> type:
    """Return a class for code that calls segmenters directly, and so expects frame indices."""

    def segment_levels(self: Any, hier: bool) -> tuple[list[Any], list[Any]]:
        from msaf_skip.plugin.process import segment_frames

        return segment_frames(self, algorithm, hier)

    methods = {
        "processFlat": lambda self: tuple(levels[0] for levels in segment_levels(self, False)),
        "processHierarchical": lambda self: segment_levels(self, True),
    }
    bases = (msaf.algorithms.interface.SegmenterInterface, *mixins)
    return type("Segmenter", bases, methods | attributes)
