"""`msaf.process` with our ids."""

import json
import random
import shutil
from pathlib import Path

import av
import jams
import matplotlib.pyplot as plt
import numpy as np
import pytest
import soundfile

from msaf_skip import MsafSkipError, __version__, segment
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.plugin.host import find_segmenter_class


def write_m4a(path, samples):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=22050, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = 22050
        container.mux([*stream.encode(frame), *stream.encode(None)])


def test_get_all_algorithms_lists_every_detector(msaf):
    assert set(msaf.get_all_boundary_algorithms()) >= {*DETECTORS, "sf", "foote", "olda"}
    labellers = set(msaf.get_all_label_algorithms())
    assert labellers & set(DETECTORS) == {name for name in DETECTORS if DETECTORS[name].labels}


@pytest.mark.parametrize("algorithm", DETECTORS)
def test_process_returns_and_saves_result_of_segment(msaf, dataset, algorithm, monkeypatch):
    monkeypatch.setattr(msaf.base.Features, "features", property(lambda _: pytest.fail("features")))
    audio = dataset / "audio" / "one.wav"
    expected = segment(audio, algorithm=algorithm)
    times, labels = msaf.process(audio, boundaries_id=algorithm)
    np.testing.assert_array_equal(times, expected.times)
    assert len(labels) == len(times) - 1
    assert (labels == -1).all() == (expected.letters is None)

    (annotation,) = jams.load(str(dataset / "estimations" / "one.jams"), strict=True).annotations
    np.testing.assert_allclose(annotation.to_interval_values()[0], expected.intervals)
    assert annotation.sandbox.msaf_skip_version == __version__
    assert expected.provenance.items() <= vars(annotation.sandbox).items()
    assert ("weights_sha256" in annotation.sandbox) == DETECTORS[algorithm].trained
    assert msaf.eval.process(audio, algorithm)["track_id"].tolist() == ["one"]
    assert not list(Path.cwd().iterdir())


def test_process_partial_config_is_completed_and_not_mutated(msaf, song_file):
    config = {"spacing": np.float32(15)}
    times, _ = msaf.process(str(song_file), boundaries_id="baseline", config=config)
    assert times.tolist() == [0, 15, 30, 40]
    assert config == {"spacing": 15}


def test_process_config_names_sidecar_file(msaf, song_file, tmp_path, section_times):
    analysis = song_file.with_name("song.analysis.json").rename(tmp_path / "other.json")
    with pytest.raises(MsafSkipError, match=r"song\.wav: no analysis at"):
        msaf.process(song_file, boundaries_id="ten")
    times, _ = msaf.process(song_file, boundaries_id="ten", config={"analysis": analysis})
    np.testing.assert_array_equal(times, section_times)


def test_process_unknown_config_key_warns(msaf, song_file, caplog):
    msaf.process(song_file, boundaries_id="baseline", config={"spaceing": 5})
    assert "spaceing" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels_id": "foote"}, "unknown labels_id 'foote'"),
        ({"labels_id": "ten"}, "unknown labels_id 'ten'"),
        ({"hier": True}, "baseline.* one level"),
        ({"config": {"spacing": "12"}}, "spacing=.* must be a number"),
        ({"config": {"weights": 3}}, "must be a path"),
        ({"labels_id": "fmc2d", "feature": "nope"}, "song.wav: MSAF's fmc2d failed.*nope"),
    ],
)
def test_process_invalid_argument_raises(msaf, song_file, arguments, message):
    with pytest.raises(MsafSkipError, match=message):
        msaf.process(song_file, boundaries_id="baseline", **arguments)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), (b"", "empty"), (b"not audio", "decoded")]
)
def test_process_invalid_file_raises_and_writes_nothing(msaf, content, cause):
    if content is not None:
        Path("bad.mp3").write_bytes(content)
    with pytest.raises(MsafSkipError, match=f"bad.mp3: .*{cause}"):
        msaf.process("bad.mp3", boundaries_id="baseline")
    assert not Path("estimations").exists()


@pytest.mark.parametrize("labels_id", ["fmc2d", "scluster", "cnmf", "vmo"])
def test_process_msaf_labeller_keeps_times_and_random_state(
    msaf, song_file, section_times, labels_id
):
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    settings = {"fmc2d": "k", "scluster": "scluster_k", "cnmf": "rank_labels", "vmo": "vmo_k"}
    config = {settings[labels_id]: 2}
    times, labels = msaf.process(
        song_file, boundaries_id="ten", labels_id=labels_id, feature="pcp", config=config
    )
    np.testing.assert_array_equal(times, section_times)
    assert len(labels) == 4
    assert set(labels) <= {0, 1}
    if labels_id in ("fmc2d", "cnmf"):  # The others use only a section's first beat
        assert labels.tolist() == [0, 1, 0, 1]
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    assert not list(Path.cwd().iterdir())


def test_process_replaced_audio_uses_no_stale_features(msaf, song_file, song_samples):
    msaf.process(str(song_file), boundaries_id="foote", feature="pcp")  # 0.1.80 caches these
    verse, chorus = np.split(song_samples, 4)[:2]
    soundfile.write(song_file, np.concatenate([verse, verse, chorus]), 22050)
    times, labels = msaf.process(
        song_file,
        boundaries_id="baseline",
        labels_id="fmc2d",
        feature="pcp",
        config={"spacing": 10, "k": 2},
    )
    assert (times.tolist(), labels.tolist()) == ([0, 10, 20, 30], [0, 0, 1])


@pytest.mark.parametrize("labels_id", ["scluster", "cnmf"])
@pytest.mark.parametrize("gain", [1, 0])
def test_process_labeller_on_short_or_silent_clip_gives_one_label(
    msaf, song_samples, labels_id, gain
):
    soundfile.write("clip.wav", gain * song_samples[: 5 * 22050], 22050)
    times, labels = msaf.process(
        "clip.wav",
        boundaries_id="baseline",
        labels_id=labels_id,
        feature="pcp",
        config={"spacing": 2},
    )
    assert (times.tolist(), labels.tolist()) == ([0, 2, 4, 5], [0, 0, 0])


def test_process_sections_shorter_than_beat_are_labelled(msaf, song_samples):
    write_m4a("clip.m4a", song_samples[: 20 * 22050])
    times, labels = msaf.process(
        "clip.m4a",
        boundaries_id="baseline",
        labels_id="scluster",
        feature="pcp",
        config={"spacing": 0.2},
    )
    assert len(labels) == len(times) - 1 >= 100
    assert labels[25] != labels[75]


def test_process_plot_and_sonify_show_boundaries(msaf, dataset, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    audio = dataset / "audio" / "one.wav"
    msaf.process(audio, boundaries_id="baseline", plot=True, sonify_bounds=True)
    assert [label.get_text() for label in plt.gca().get_yticklabels()] == ["GT", "baseline"]
    plt.close()
    mix, song = soundfile.read("out_bounds.wav")[0][: 40 * 22050], soundfile.read(audio)[0]
    clicks = mix - song * (mix @ song) / (song @ song)  # Later releases normalize the mix
    assert set(np.flatnonzero(abs(clicks) > 0.1) // 22050) == {0, 12, 24, 36}


def test_process_out_bounds_replaces_only_own_output(msaf, dataset):
    first, second = sorted((dataset / "audio").iterdir())
    arguments = {"boundaries_id": "baseline", "sonify_bounds": True}
    for audio in (first, second):
        msaf.process(audio, out_bounds="clicks.wav", **arguments)
    contents = first.read_bytes(), second.read_bytes()
    for path in (first, second):
        with pytest.raises(MsafSkipError, match=path.name):
            msaf.process(first, out_bounds=path, **arguments)
    assert (first.read_bytes(), second.read_bytes()) == contents


def test_process_plot_single_label_names_both_ids(msaf, song_file, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    config = {"n_segments": 1, "feature": "pcp"}
    msaf.process(song_file, boundaries_id="baseline", labels_id="cnmf", plot=True, config=config)
    assert plt.gca().get_yticklabels()[0].get_text() == "baseline + cnmf"
    plt.close()


def test_process_dataset_includes_every_format_and_skips_invalid_file(
    msaf, dataset, song_samples, caplog
):
    dataset = dataset.rename(dataset.with_name("ds[1]"))
    for seconds, name in enumerate(["a.flac", "a b.ogg", "c.v2.WAV"], 1):
        soundfile.write(dataset / "audio" / name, song_samples[: seconds * 22050], 22050)
    (dataset / "audio" / "bad.mp3").write_text("not audio")
    results = msaf.process(dataset, boundaries_id="baseline", n_jobs=1)
    assert [times[-1:].tolist() for times, _ in results] == [[2], [1], [], [3], [40], [40]]
    saved = {file.stem for file in (dataset / "estimations").glob("*.jams")}
    assert saved == {"a", "a b", "c.v2", "one", "two"}
    assert "bad.mp3: cannot be decoded" in caplog.text


def test_process_dataset_duplicate_track_id_raises(msaf, dataset):
    shutil.copy(dataset / "audio" / "one.wav", dataset / "audio" / "one.aif")
    with pytest.raises(MsafSkipError, match=r"one\.wav has the same track id"):
        msaf.process(dataset, boundaries_id="baseline")


def test_process_dataset_all_tracks_fail_raises(msaf, dataset):
    shutil.rmtree(dataset / "analyses")
    with pytest.raises(MsafSkipError, match=r"one\.wav: no analysis"):
        msaf.process(dataset, boundaries_id="ten", n_jobs=1)


def test_process_dataset_without_audio_runs_detector_that_needs_none(msaf, dataset, section_times):
    shutil.rmtree(dataset / "audio")
    results = msaf.process(dataset, boundaries_id="ten", n_jobs=1)
    np.testing.assert_array_equal([times for times, _ in results], [section_times] * 2)
    assert msaf.eval.process(dataset, "ten", n_jobs=1)["HitRate_t0.5F"].tolist() == [1, 1]


def test_process_dataset_workers_use_working_directory(msaf, dataset, tmp_path, monkeypatch):
    for start in (5, 7):
        copy = shutil.copytree(dataset, tmp_path / str(start) / "data")
        sections = [{"start": start, "duration": 40 - start}]
        (copy / "analyses" / "one.json").write_text(json.dumps({"sections": sections}))
        monkeypatch.chdir(copy.parent)
        (times, _), _ = msaf.process("data", boundaries_id="ten", n_jobs=2)
        assert times.tolist() == [0, start, 40]


def test_msaf_step_functions_accept_our_ids(msaf, dataset, section_times):
    file_struct = msaf.io.get_dataset_files(str(dataset))[0]
    config = msaf.io.get_configuration("pcp", False, False, "ten", None) | {"hier": False}
    times, labels = msaf.run.run_algorithms(file_struct, "ten", None, config)
    msaf.io.save_estimations(file_struct, times, labels, "ten", None, **config)
    assert msaf.eval.process_track(file_struct, "ten", None, config)["HitRate_t0.5F"] == 1
    np.testing.assert_array_equal(
        msaf.run.process_track(file_struct, "ten", None, config)[0], times
    )

    features = msaf.base.Features.select_features("pcp", file_struct, False, False)
    segmenter = find_segmenter_class(msaf, "ten")(file_struct, features=features, **config)
    frames, labels = segmenter.processFlat()
    np.testing.assert_allclose(features.frame_times[frames[1:-1]], section_times[1:-1], atol=0.25)
    assert frames[-1] == len(features.features) - 1
    assert labels.tolist() == [-1] * 4


def test_process_array_equals_segment_and_saves_nothing(msaf, song_samples, monkeypatch):
    stereo = np.stack([song_samples, song_samples / 2])
    if not hasattr(msaf.io, "AudioStruct"):
        with pytest.raises(MsafSkipError, match="in_path must be a path in MSAF"):
            msaf.process(stereo, boundaries_id="structure-nn")
        return
    times, labels = msaf.process(
        stereo, sr=22050, boundaries_id="baseline", labels_id="fmc2d", feature="pcp"
    )
    assert (times.tolist(), len(labels)) == ([0, 12, 24, 36, 40], 4)
    assert msaf.process(stereo, sr=22050, boundaries_id="foote", feature="pcp")[0][-1] == 40
    monkeypatch.setattr(msaf.base.Features, "features", property(lambda _: pytest.fail("features")))
    times, _ = msaf.process(stereo, sr=22050, boundaries_id="audio-nn-finetune")
    np.testing.assert_array_equal(
        times, segment(stereo, 22050, algorithm="audio-nn-finetune").times
    )
    assert not list(Path.cwd().iterdir())
    msaf.process(stereo, sr=22050, boundaries_id="baseline", sonify_bounds=True)
    assert soundfile.info("out_bounds.wav").duration == pytest.approx(40, abs=0.2)
    with pytest.raises(MsafSkipError, match="sr= is required"):
        msaf.process(stereo, boundaries_id="baseline")


def test_ui_session_lists_runs_and_exports_our_ids(msaf, dataset, monkeypatch):
    session_module = pytest.importorskip("msaf.ui.session")
    audio = dataset / "audio" / "one.wav"
    session = session_module.Session([str(audio)])
    assert set(DETECTORS) <= set(session.get_info()["boundaries"])
    (song,) = session.songs
    labelled = song.segment("ten", "fmc2d", "pcp", None)
    assert labelled["scores"][0]["HitRate_0.5F"] == 1
    monkeypatch.setattr(msaf.base.Features, "features", property(lambda _: pytest.fail("features")))
    result = song.segment("structure-nn", "structure-nn", "structembs", None)
    assert [section["end"] for section in result["segments"]] == segment(audio).times[1:].tolist()
    (annotation,) = json.loads(song.export_jams(result["id"]))["annotations"]
    assert annotation["sandbox"]["boundaries_id"] == "structure-nn"
    session.close()


def test_ui_precompute_skips_id_whose_sidecar_is_missing(msaf, song_samples):
    session_module = pytest.importorskip("msaf.ui.session")
    soundfile.write("clip.wav", song_samples[: 5 * 22050], 22050)
    song = session_module.Song("clip.wav")
    song.precompute("cache", ["ten", "baseline"], ["structure-nn"], ["pcp"])
    arguments = {"labels_id": None, "feature": "pcp", "barwise": False}
    assert song.is_saved("segment", boundaries_id="baseline", **arguments)
    assert not song.is_saved("segment", boundaries_id="ten", **arguments)
