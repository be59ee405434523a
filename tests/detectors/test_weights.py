import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from msaf_skip import MsafSkipError, segment
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.weights import (
    SHIPPED,
    ModelCard,
    create_network,
    open_weights,
    save_weights,
)

TRAINED = [detector for detector in DETECTORS.values() if detector.trained]
CNN = DETECTORS["audio-nn-salami"]


@pytest.mark.parametrize("detector", TRAINED, ids=lambda detector: detector.id)
def test_shipped_weights_have_card(detector):
    weights = open_weights(detector)
    assert weights.card.algorithm == detector.id
    assert weights.card.licence == "CC BY-SA 4.0"
    assert weights.card.song_ids
    assert not [name for name in weights.card.song_ids if "rwc" in name.lower()]
    assert all(value.isfinite().all() for value in weights.network().parameters())


def test_shipped_weights_stay_under_size_limit():
    assert sum(file.stat().st_size for file in SHIPPED.glob("*.safetensors")) < 10e6


def test_shipped_cnns_train_on_equally_large_sets():
    annotated = set(open_weights(CNN).card.song_ids)
    listened = set(open_weights(DETECTORS["audio-nn-skip-profiles"]).card.song_ids) - annotated
    assert min(len(listened), len(annotated)) > 1000


def test_save_weights_round_trips_with_same_hash(tmp_path):
    network, card = create_network(CNN), ModelCard(CNN.id, "two songs", "CC0", ["a", "b"])
    for name in ("first", "second"):
        save_weights(tmp_path / name, network, card)
    first, second = (open_weights(CNN, tmp_path / name) for name in ("first", "second"))
    assert (first.card, first.sha256) == (card, second.sha256)
    torch.testing.assert_close(
        first.network().first.weight, network.first.weight, atol=1e-3, rtol=0
    )


def test_open_weights_rejects_pickle(tmp_path):
    (tmp_path / "old.pt").write_bytes(pickle.dumps({"weights": [1.0]}))
    with pytest.raises(MsafSkipError, match=r"old\.pt: not a weights file"):
        open_weights(CNN, tmp_path / "old.pt")


def test_segment_rejects_nan_weights(song_file, tmp_path):
    network = create_network(CNN).requires_grad_(False)
    network.second.weight[0, 0, 0, 0] = torch.nan
    save_weights(tmp_path / "nan", network, ModelCard(CNN.id, "", "", []))
    with pytest.raises(MsafSkipError, match="NaN"):
        segment(song_file, algorithm=CNN.id, weights=tmp_path / "nan")


def test_segment_rejects_weights_of_wrong_shape(song_file, tmp_path):
    save_weights(tmp_path / "other", torch.nn.Linear(1, 1), ModelCard(CNN.id, "", "", []))
    with pytest.raises(MsafSkipError, match="do not fit"):
        segment(song_file, algorithm=CNN.id, weights=tmp_path / "other")


def test_open_weights_rejects_later_format(tmp_path):
    metadata = {"msaf_skip": json.dumps({"format_version": 99})}
    save_file({"x": torch.zeros(1)}, tmp_path / "next.safetensors", metadata)
    with pytest.raises(MsafSkipError, match="format 99 needs a newer msaf_skip"):
        open_weights(CNN, tmp_path / "next.safetensors")


def test_open_weights_rejects_other_network():
    with pytest.raises(MsafSkipError, match="are for skipprofile-nn, not audio-nn-salami"):
        open_weights(CNN, SHIPPED / "skipprofile-nn.safetensors")
