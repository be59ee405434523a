"""MSAF's own ids under our patches, and `MsafRunner`."""

import random
from pathlib import Path
from types import SimpleNamespace

import librosa
import numpy as np
import pytest
import soundfile
from test_process import write_m4a

from msaf_skip import MsafSkipError
from msaf_skip.datasets.layout import Track
from msaf_skip.plugin import features
from msaf_skip.plugin.legacy import is_legacy
from msaf_skip.plugin.runner import MsafRunner, get_run_version, validate_run

SR = 22050


@pytest.fixture
def clip(msaf, song_samples):
    soundfile.write("clip.wav", song_samples[: 20 * SR], SR)
    return Path("clip.wav").absolute()


@pytest.fixture
def legacy_only(msaf):
    if not is_legacy(msaf):
        pytest.skip("tests a patch of MSAF 0.1.80")


@pytest.fixture
def hpss_calls(monkeypatch):
    calls, compute_hpss = [], features.compute_hpss
    monkeypatch.setattr(features, "compute_hpss", lambda y: calls.append(1) or compute_hpss(y))
    return calls


@pytest.mark.parametrize("sample_count", [3000, 3 * SR])
def test_compute_hpss_equals_librosa(msaf, song_samples, sample_count):
    samples = song_samples[:sample_count]
    np.testing.assert_array_equal(features.compute_hpss(samples), librosa.effects.hpss(samples))


@pytest.mark.usefixtures("legacy_only")
def test_process_separates_once_and_again_for_replaced_audio(msaf, clip, song_samples, hpss_calls):
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    for algorithm in ("olda", "foote"):
        assert msaf.process(clip, boundaries_id=algorithm)[0][-1] == 20
    assert len(hpss_calls) == 1
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    soundfile.write(clip, song_samples[: 8 * SR], SR)
    assert msaf.process(clip, boundaries_id="foote")[0][-1] == 8


@pytest.mark.usefixtures("legacy_only")
def test_sf_passes_integer_k_to_librosa(msaf, monkeypatch):
    monkeypatch.setattr("librosa.segment.recurrence_matrix", lambda data, k: k)
    k = msaf.algorithms.sf.segmenter.librosa.segment.recurrence_matrix(None, k=6.12)
    assert repr(k) == "6"


@pytest.mark.usefixtures("legacy_only")
def test_features_corrupt_file_is_recomputed_and_valid_without_audio(msaf, song_samples):
    soundfile.write("clip.wav", song_samples[: 3 * SR], SR)
    file_struct = msaf.io.FileStruct("clip.wav")

    def compute_features():
        return msaf.base.Features.select_features("mfcc", file_struct, False, True).features

    first, file = compute_features(), Path(file_struct.features_file)
    file.write_bytes(file.read_bytes()[:500])
    np.testing.assert_array_equal(compute_features(), first)
    Path("clip.wav").write_bytes(b"")
    with pytest.raises(MsafSkipError, match="empty"):
        compute_features()
    Path("clip.wav").unlink()
    np.testing.assert_array_equal(compute_features(), first)


def test_process_dataset_includes_every_format_without_ffmpeg(msaf, song_samples, monkeypatch):
    monkeypatch.setenv("PATH", "")
    directory = Path("ds[1]/audio")
    directory.mkdir(parents=True)
    write_m4a(directory / "a.m4a", song_samples[:SR])
    soundfile.write(directory / "b.WAV", song_samples[: 2 * SR], SR)
    soundfile.write(directory / "c.flac", song_samples[: 3 * SR], SR)
    results = msaf.process(directory.parent, boundaries_id="foote", feature="mfcc", n_jobs=1)
    assert [round(times[-1]) for times, _ in results] == [1, 2, 3]


def test_detect_with_labeller_and_settings_equals_process(msaf, clip, hpss_calls):
    runs = [("foote", "fmc2d", {"M_gaussian": 8, "L_peaks": 8, "k": 2}), ("scluster", None, {})]
    with MsafRunner(Track("clip", clip.parent, clip)) as runner:
        results = [runner.detect(*run) for run in runs]
        unlabelled = runner.detect("foote")
    assert (len(hpss_calls), list(Path.cwd().iterdir())) == (1, [clip])
    assert unlabelled.letters is None
    assert unlabelled.times.tolist() != results[0].times.tolist()
    for (algorithm, labeller, settings), result in zip(runs, results, strict=True):
        config = msaf.io.get_configuration("pcp", False, False, algorithm, labeller) | settings
        times, labels = msaf.process(
            clip, boundaries_id=algorithm, labels_id=labeller, feature="pcp", config=config
        )
        assert result.times.tolist() == times.tolist()
        assert result.letters == [chr(65 + int(label)) for label in labels]


def test_detect_runs_third_party_algorithm(msaf, clip, monkeypatch):
    class Segmenter(msaf.algorithms.interface.SegmenterInterface):
        def processFlat(self):
            last_frame = len(self._preprocess()) - 1
            return np.array([0, self.config["index"], last_frame]), np.array([0, 1])

    config = {"index": 100}
    if hasattr(msaf.algorithms, "algorithms_registry"):
        attributes = {"algo_id": "custom", "default_config": config, "__module__": __name__}
        monkeypatch.setitem(msaf.algorithms.algorithms_registry, "custom", Segmenter)
        type("Custom", (Segmenter, msaf.algorithms.BoundaryMixin), attributes)
    else:
        module = SimpleNamespace(algo_id="custom", config=config, Segmenter=Segmenter)
        vars(module).update(is_boundary_type=True, is_label_type=False)
        monkeypatch.setattr(msaf.algorithms, "custom", module, raising=False)
        monkeypatch.setattr(msaf.algorithms, "__all__", [*msaf.algorithms.__all__, "custom"])
    settings = {"index": 200, "feature": "mfcc", "framesync": True}
    with MsafRunner(Track("clip", clip.parent, clip)) as runner:
        result = runner.detect("custom", settings=settings)
    assert result.times[1] == pytest.approx(200 * 1024 / SR)
    before = get_run_version("custom")
    config["index"] = 5
    assert before["msaf_version"] == msaf.__version__
    assert get_run_version("custom") != before


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (("fote",), "did you mean 'foote'"),
        (("sf", "olda"), "unknown labels_id 'olda'"),
        (("sf", None, {"k_nearst": 1}), "did you mean 'k_nearest'"),
        (("sf", None, {"feature": "mfc"}), "did you mean 'mfcc'"),
    ],
)
def test_validate_run_misspelt_name_raises(run, message):
    with pytest.raises(MsafSkipError, match=message):
        validate_run(*run)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("cbm", {"barwise": False}), ("cc", {}), ("siplca", {})]
)
def test_detect_algorithm_of_later_release_equals_process(msaf, clip, algorithm, settings):
    if algorithm not in msaf.get_all_boundary_algorithms():
        pytest.skip(f"MSAF {msaf.__version__} has no {algorithm}")
    with MsafRunner(Track("clip", clip.parent, clip)) as runner:
        result = runner.detect(algorithm, settings=settings)
    times, _ = msaf.process(clip, boundaries_id=algorithm, feature="pcp", **settings)
    assert result.times.tolist() == times.tolist()
    assert result.provenance["msaf_version"] == msaf.__version__
