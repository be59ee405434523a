import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import msaf_skip
from msaf_skip import MsafSkipError
from msaf_skip.cli import main
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.detectors.skipprofile_nn import build_network_input
from msaf_skip.detectors.weights import ModelCard, save_weights
from msaf_skip.metrics import compute_inner_f
from msaf_skip.networks.paper import FeedForward
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.profile import write_profile
from msaf_skip.skips.simulate import MEASURED_HEIGHT, STRONG_HEIGHT, Settings, simulate_profile
from msaf_skip.training.loop import fit_network
from msaf_skip.training.methods import Schedule
from msaf_skip.training.stages import skipprofile as stage
from msaf_skip.training.weak_labels import (
    get_weak_label_path,
    read_weak_labels,
    select_confident_regions,
    write_weak_labels,
)
from msaf_skip.util.files import hash_file

HEIGHTS = (MEASURED_HEIGHT, STRONG_HEIGHT)


def simulate_song(seed, streams=1e6, height=STRONG_HEIGHT):
    rng = np.random.default_rng(seed)
    boundaries = np.cumsum(rng.uniform(10, 30, 22))
    sections = Segmentation.from_boundaries(boundaries[boundaries < 220], 230.0)
    settings = Settings(streams=(streams, streams), height=height)
    return simulate_profile({"structural": sections}, rng, settings), sections


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    songs = (
        simulate_song(seed, 10 ** (4 + seed % 3), HEIGHTS[seed % 2]) for seed in range(100, 500)
    )
    examples = [example for song in songs if (example := stage.build_profile_example(*song))]
    torch.manual_seed(0)
    network = FeedForward()
    schedule = Schedule(steps=600, batch_size=128, learning_rate=3e-3, anneal=True)
    fit_network(
        network,
        lambda rng: stage.compute_batch_loss(network, examples, schedule, rng),
        schedule,
        seed=0,
        title="test",
    )
    path = tmp_path_factory.mktemp("weights") / "skipprofile-nn.safetensors"
    save_weights(path, network, ModelCard("skipprofile-nn", "simulated", "MIT", ["a", "b"]))
    return path


def segment(profile, weights):
    return msaf_skip.segment(skip_profile=profile, algorithm="skipprofile-nn", weights=weights)


def test_feed_forward_layers_match_paper():
    modules = list(FeedForward().modules())
    shapes = [tuple(layer.weight.shape) for layer in modules if isinstance(layer, torch.nn.Linear)]
    assert shapes == [(64, 300), *[(64, 64)] * 4, (1, 64)]
    assert [layer.p for layer in modules if isinstance(layer, torch.nn.Dropout)] == [0.5] * 5


def test_scan_whole_song_equals_sliding_window():
    network = FeedForward().eval()
    signal = torch.from_numpy(build_network_input(simulate_song(0)[0]))
    per_window = torch.stack([network(signal[k : k + 300]) for k in range(2300)])
    torch.testing.assert_close(network.scan_profile(signal), per_window)


def test_build_profile_example_samples_as_paper():
    profile, _ = simulate_song(0)
    example = stage.build_profile_example(profile, Segmentation.from_boundaries([50, 100], 230.0))
    positives, negatives = (example["starts"][example["targets"] == kind] for kind in (1, 0))
    assert positives.tolist() == [*range(490, 511), *range(990, 1011)]
    assert len(set(negatives) - set(positives)) == len(negatives) == 1000
    assert np.exp(example["logit_offset"]) == pytest.approx((2300 - 42) / 1000)


def test_example_data_set_track_uses_requested_level(shared_dataset):
    track = list_tracks(shared_dataset)[0]
    assert stage.build_example(track, "structural")["targets"].sum() == 3 * 21
    with pytest.raises(MsafSkipError, match=r"one\.jams: no extended level"):
        stage.build_example(track, "extended")


def test_segment_trained_weights_find_unseen_boundaries(weights):
    pairs = [
        (truth.times, segment(profile, weights).times)
        for profile, truth in map(simulate_song, range(20))
    ]
    assert np.mean([compute_inner_f(*pair, 3) for pair in pairs]) > 0.6
    assert np.mean([compute_inner_f(*pair, 0.5) for pair in pairs]) > 0.25


@pytest.mark.parametrize(
    "skips",
    [np.zeros(2000), np.full(2000, 7), np.random.default_rng(0).poisson(20, 2000), np.arange(9)],
    ids=["empty", "flat", "noise", "clip"],
)
def test_segment_featureless_profile_returns_one_section(weights, skips):
    assert segment(SkipProfile(skips), weights).times.tolist() == [0, len(skips) / 10]


def test_segment_padded_profile_adds_no_boundary(weights):
    profile, _ = simulate_song(0)
    padded = segment(profile.fitted_to(300, "song"), weights)
    assert padded.times.tolist() == [*segment(profile, weights).times[:-1], 300]


def test_segment_too_few_skips_raises(weights, tmp_path):
    few, _ = simulate_song(0, streams=50)
    write_profile(tmp_path / "few.csv", few)
    with pytest.raises(MsafSkipError, match=rf"few\.csv: too few .* has {few.skips.sum()},"):
        segment(tmp_path / "few.csv", weights)
    assert segment(simulate_song(0, streams=1000)[0], weights).curve.values.max() > 0


@pytest.mark.parametrize(("streams", "min_hit_rate"), [(1e4, 0.4), (1e5, 0.55), (1e6, 0.7)])
def test_segment_shipped_weights_give_calibrated_confidences(streams, min_hit_rate):
    confidences, hits = [], []
    for seed in range(40):
        profile, truth = simulate_song(seed, streams, MEASURED_HEIGHT)
        result = segment(profile, None)
        confidences.extend(result.confidences)
        hits.extend(np.abs(result.times[1:-1, None] - truth.times[1:-1]).min(axis=1) <= 3)
    assert len(hits) > 150 and np.mean(hits) > min_hit_rate
    assert np.mean(confidences) == pytest.approx(np.mean(hits), abs=0.1)


def test_segment_weak_surges_are_not_featureless(weights):
    profiles = [simulate_song(seed, 1e5, MEASURED_HEIGHT)[0] for seed in range(30)]
    assert np.mean([len(segment(profile, weights).times) > 2 for profile in profiles]) >= 0.9


def test_segment_format_2_weights_give_released_result(tmp_path):
    rng = np.random.RandomState(0)  # NumPy guarantees the stream of the legacy generator
    tensors = {
        name: (rng.standard_normal(value.shape) / 7).astype(np.float16)
        for name, value in FeedForward().state_dict().items()
    }
    card = asdict(ModelCard("skipprofile-nn", "nothing", "CC0", [])) | {"format_version": 2}
    save_file(tensors, tmp_path / "old.safetensors", {"msaf_skip": json.dumps(card)})
    skips = rng.poisson(np.where(np.arange(600) % 150 < 30, 6, 2))
    result = segment(SkipProfile(skips), tmp_path / "old.safetensors")
    # Computed by the release that wrote format 2.
    assert result.times == pytest.approx([0.0, 9.5, 22.5, 37.2, 51.2, 57.7, 60.0])
    assert result.confidences == pytest.approx([0.6141, 0.7007, 0.7497, 0.7907, 0.6383], abs=1e-4)


@pytest.mark.parametrize(("calibrated", "peak"), [(True, 0.45), (False, 0.55)])
def test_select_confident_regions_drops_uncertain_regions(calibrated, peak):
    values = np.full(600, 0.02)
    values[100:120], values[300:320], values[500:] = 0.9, peak, 0
    result = Segmentation.from_boundaries(
        [11, 31], 60, confidences=np.array([0.9, 0.5]), curve=Curve(values, 10)
    )
    boundaries, negatives = select_confident_regions(result, calibrated)
    assert boundaries.tolist() == [11]
    assert negatives.tolist() == [[0, 9.5], [12.5, 29.5], [32.5, 45]]


def test_write_weak_labels_without_references_finds_true_boundaries(weights, tmp_path):
    truths = {}
    for seed in range(10):
        profile, truths[str(seed)] = simulate_song(seed)
        write_profile(tmp_path / "skip_profiles" / f"{seed}.csv", profile)
    write_weak_labels(tmp_path, weights, n_jobs=1)
    errors = []
    for track in list_tracks(tmp_path):
        labels = read_weak_labels(get_weak_label_path(track))
        assert labels.song_ids == ["a", "b"] and labels.weights_sha256 == hash_file(weights)
        errors += [np.abs(truths[track.id].times - time).min() for time in labels.boundaries]
    assert len(errors) > 5 and np.median(errors) < 0.7


def test_weak_label_command_bad_profile_labels_the_others(weights, dataset, capsys):
    (dataset / "skip_profiles" / "one.csv").write_text("time,skips\n0,x\n")
    with pytest.raises(SystemExit) as exit_info:
        main(["weak-label", str(dataset), "--weights", str(weights), "-j", "1"])
    assert exit_info.value.code == 1 and "one.csv: skips is 'x'" in capsys.readouterr().err
    assert [path.name for path in (dataset / "weak_labels").glob("[!.]*")] == ["two.json"]
    shutil.rmtree(dataset / "skip_profiles")
    with pytest.raises(MsafSkipError, match="no profiles"):
        write_weak_labels(dataset, weights)


def test_write_weak_labels_edited_file_is_kept(weights, dataset):
    first, _ = write_weak_labels(dataset, weights, n_jobs=1)
    write_weak_labels(dataset, n_jobs=1)
    first.write_text("mine")
    with pytest.raises(MsafSkipError, match="was changed"):
        write_weak_labels(dataset, weights, n_jobs=1)
    assert first.read_text() == "mine"


@pytest.mark.parametrize(
    ("document", "cause"), [({"format_version": 2}, "newer msaf_skip"), ([], "not a file from")]
)
def test_read_weak_labels_unknown_format_raises(tmp_path, document, cause):
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(MsafSkipError, match=cause):
        read_weak_labels(tmp_path / "a.json")
