"""A registered detector that has weights, labels its sections and finds two levels."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jams
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from msaf_skip import MsafSkipError, Segmentation
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.detectors import weights
from msaf_skip.detectors.registry import DETECTORS, Detector
from msaf_skip.plugin.registration import register_detectors
from msaf_skip.util.files import hash_file

TOY_DETECTOR = Detector("toy-nn", "toy_nn", ("audio",), labels=True, hierarchical=True)


def label(song, times, options, weights):
    assert (times[0], times[-1]) == (0, song.duration)
    is_odd = (times[:-1] + times[1:]) / 2 // 10 % 2 == 1
    labels = np.where(is_odd, "chorus", "verse").tolist()
    return Segmentation(times, labels, np.where(is_odd, "B", "A").tolist())


def detect(song, options, weights):
    coarse, fine = (label(song, np.arange(0, 41.0, step), options, weights) for step in (10, 5))
    return replace(coarse, extended=fine if options.hier else None)


def write_weights(path, trained_on):
    weights.save_weights(
        path, torch.nn.Linear(1, 1), weights.ModelCard(TOY_DETECTOR.id, trained_on, "MIT", [])
    )
    return path


@pytest.fixture(autouse=True)
def toy_detector(msaf, monkeypatch, tmp_path):
    module = SimpleNamespace(detect=detect, label=label)
    monkeypatch.setitem(sys.modules, "msaf_skip.detectors.toy_nn", module)
    monkeypatch.setitem(DETECTORS, TOY_DETECTOR.id, TOY_DETECTOR)
    monkeypatch.setattr(msaf.algorithms, "__all__", list(msaf.algorithms.__all__))
    # MSAF 1.0 registers in this dictionary, and earlier releases in `__all__`.
    registry = getattr(msaf.algorithms, "algorithms_registry", {})
    monkeypatch.setattr(weights, "SHIPPED", tmp_path / "shipped")
    write_weights(tmp_path / "shipped" / "toy-nn.safetensors", "nothing")
    with mock.patch.dict(registry):
        register_detectors(msaf)
        yield


@pytest.fixture
def audio(dataset):
    return dataset / "audio" / "one.wav"


def read_saved(audio):
    return jams.load(str(audio.parents[1] / "estimations" / "one.jams"), strict=True).annotations


@pytest.mark.parametrize("boundaries_id", ["toy-nn", "ten", "gt"])
def test_process_our_labeller_returns_numbers_and_saves_labels(msaf, audio, boundaries_id):
    times, labels = msaf.process(audio, boundaries_id=boundaries_id, labels_id="toy-nn")
    assert (times.tolist(), labels.tolist()) == ([0, 10, 20, 30, 40], [0, 1, 0, 1])
    (annotation,) = read_saved(audio)
    assert annotation.to_interval_values()[1] == ["verse", "chorus"] * 2
    assert annotation.sandbox.letters == list("ABAB")
    assert annotation.sandbox.trained_on == "nothing"
    scores = msaf.eval.process(audio, boundaries_id, "toy-nn")
    assert scores[["PWF", "Sf"]].to_numpy().tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("boundaries_id", "hier"), [("sf", False), ("olda", False), ("scluster", True)]
)
def test_process_our_labeller_keeps_times_of_msaf_algorithm(msaf, audio, boundaries_id, hier):
    config = {"num_layers": 3} if hier else {}
    config = msaf.io.get_configuration("pcp", False, False, boundaries_id, None) | config
    arguments = {"boundaries_id": boundaries_id, "feature": "pcp", "hier": hier, "config": config}
    times, labels = msaf.process(audio, labels_id="toy-nn", **arguments)
    expected, _ = msaf.process(str(audio), **arguments)
    if hier:
        assert len(times) == len(labels) == 3
        times, labels, expected = times[-1], labels[-1], expected[-1]
    np.testing.assert_array_equal(times, expected)
    assert set(labels) == {0, 1}
    assert [annotation.sandbox.labels_id for annotation in read_saved(audio)] == ["toy-nn", None]


def test_process_hier_returns_saves_scores_and_plots_two_levels(msaf, audio, monkeypatch):
    monkeypatch.setattr(plt, "show", plt.close)
    times, labels = msaf.process(
        audio, boundaries_id="toy-nn", labels_id="toy-nn", hier=True, plot=True, sonify_bounds=True
    )
    assert [len(level) for level in times] == [5, 9]
    assert labels[1].tolist() == [0, 0, 1, 1] * 2
    assert Path("out_bounds.wav").exists()
    msaf.process(audio, boundaries_id="toy-nn", labels_id="toy-nn")
    multi, flat = read_saved(audio)
    assert (multi.namespace, flat.namespace) == ("multi_segment", "segment_open")
    assert multi.data[-1].value == {"label": "chorus", "letter": "B", "level": 1}

    levels = [Segmentation.from_boundaries(level[1:-1], 40) for level in times]
    reference = dict(zip(("structural", "extended"), levels, strict=True))
    write_reference(audio.parents[1] / "references" / "one.jams", reference)
    scores = msaf.eval.process(audio, "toy-nn", "toy-nn", hier=True)
    assert scores[["t_measure10", "t_measure15"]].to_numpy().tolist() == [[1, 1]]


def test_process_estimation_is_keyed_by_weights_content(msaf, audio):
    path = Path("custom.safetensors")
    hashes = []
    for trained_on in ("first", "second"):
        hashes.append(hash_file(write_weights(path, trained_on)))
        with pytest.raises(MsafSkipError, match="no estimation of toy-nn with these weights"):
            msaf.eval.process(audio, "toy-nn", config={"weights": path})
        msaf.process(audio, boundaries_id="toy-nn", config={"weights": path})
    moved = shutil.move(path, "moved.safetensors")
    msaf.process(audio, boundaries_id="toy-nn", config={"weights": moved})
    assert [annotation.sandbox.weights_sha256 for annotation in read_saved(audio)] == hashes


def test_process_weights_apply_to_labeller_of_untrained_detector(msaf, audio):
    config = {"weights": write_weights("custom.safetensors", "my songs")}
    msaf.process(audio, boundaries_id="baseline", labels_id="toy-nn", config=config)
    assert read_saved(audio)[0].sandbox.trained_on == "my songs"


def test_process_two_networks_record_both_weights(msaf, audio, monkeypatch):
    monkeypatch.setitem(DETECTORS, "toy-nn-v2", replace(TOY_DETECTOR, id="toy-nn-v2"))
    register_detectors(msaf)
    config = {"weights": write_weights("custom.safetensors", "my songs")}
    for boundaries_id in ("toy-nn-v2", "toy-nn"):
        msaf.process(audio, boundaries_id=boundaries_id, labels_id="toy-nn", config=config)
    pair, alone = (annotation.sandbox for annotation in read_saved(audio))
    assert (pair.trained_on, pair.labels_trained_on) == ("my songs", "nothing")
    assert "labels_trained_on" not in alone


def test_process_gt_reference_longer_than_audio_is_tolerated_up_to_limit(msaf, audio):
    reference = audio.parents[1] / "references" / "one.jams"
    write_reference(reference, {"structural": Segmentation.from_boundaries([10, 40.2], 40.5)})
    times, labels = msaf.process(audio, boundaries_id="gt", labels_id="toy-nn")
    assert (times.tolist(), len(labels)) == ([0, 10, 40.2, 40.5], 3)
    write_reference(reference, {"structural": Segmentation.from_boundaries([10, 90], 99)})
    with pytest.raises(MsafSkipError, match=r"one\.jams.*99"):
        msaf.process(audio, boundaries_id="gt", labels_id="toy-nn")
