import numpy as np
import pytest
import soundfile
from conftest import write_reference

from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_chart, read_forms
from msaf_skip.synthesis.score import START, Part
from msaf_skip.synthesis.vocals import open_speaker, record_speaker, render_syllables


@pytest.mark.parametrize("pitch", [45, 57, 66])
def test_render_syllables_follows_note_pitch_and_time(pitch, tmp_path):
    times = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
    buzz = sum(np.cos(2 * np.pi * 140 * partial * times) / partial for partial in range(1, 20))
    (tmp_path / "speaker").mkdir()
    soundfile.write(
        tmp_path / "speaker/a.wav", 0.2 * buzz * np.sin(4 * np.pi * times) ** 2, SAMPLE_RATE
    )
    speaker = open_speaker(record_speaker(tmp_path / "speaker", tmp_path))
    assert len(speaker.syllables) == 14  # All but the first and the last

    track = np.zeros(3 * SAMPLE_RATE, np.float32)
    note = np.array([[1.0, 1.5, pitch, 1, 3]])
    render_syllables(Part("voice", None, note), track, speaker, np.random.default_rng(0))
    assert not track[: int(0.8 * SAMPLE_RATE)].any()
    middle = track[int(1.5 * SAMPLE_RATE) :][:4096]
    period = SAMPLE_RATE / (440 * 2 ** ((pitch - 69) / 12))
    lags = np.arange(int(0.6 * period), int(1.6 * period))
    best = lags[np.argmax([middle[:-lag] @ middle[lag:] for lag in lags])]
    assert best == pytest.approx(period, rel=0.04)


def test_compose_chart_follows_form_of_reference(tmp_path):
    (tmp_path / "references").mkdir()
    labels = ["intro", "verse", "prechorus", "chorus", "postchorus"]
    write_reference(tmp_path / "references/a.jams", 2.1 * np.cumsum([0, 4, 16, 6, 8, 4]), labels)
    write_reference(tmp_path / "references/b.jams", labels=list("ABAB"))
    (form,) = read_forms(tmp_path)
    assert [bars for _, bars in form] == [4, 16, 6, 8, 4]
    sections = compose_chart(np.random.default_rng(0), form=form).sections
    assert [item.function for item in sections] == ["intro", "verse", "pre-chorus", *["chorus"] * 2]
    assert sections[-1].letter != sections[-2].letter


def test_crop_keeps_notes_beats_and_sections_aligned():
    rng = np.random.default_rng(0)
    score = arrange_chart(compose_chart(rng, 120), rng)
    times = score.levels["structural"].times
    excerpt = score.crop(start := times[2] - 0.3, score.duration)
    assert excerpt.levels["structural"].labels == score.levels["structural"].labels[2:]
    np.testing.assert_allclose(excerpt.levels["structural"].times[1:], times[3:] - start)
    assert excerpt.beats[excerpt.beats[:, 1] == 1][0, 0] == pytest.approx(0.3)
    last, original = (item.parts[1].notes[-1, START] for item in (excerpt, score))
    assert last == pytest.approx(original - start)
