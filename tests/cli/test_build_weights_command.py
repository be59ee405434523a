"""`build-weights` from start to end, on a corpus that is too small to teach anything."""

import shutil
from pathlib import Path

import mido
import numpy as np
import pytest
import soundfile
from conftest import SAMPLE_RATE, SECTION_LABELS, write_reference
from scipy import signal

import msaf_skip
from msaf_skip.datasets.layout import list_tracks, parse_song_id
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.weights import SHIPPED, open_weights

SOUNDFONT = Path("/usr/share/sounds/sf2/TimGM6mb.sf2")


def write_midi_song(path, pitch):
    """Write 36 s at 120 BPM, with a higher chorus. Without drums, a song is rendered only once."""
    melody = mido.MidiTrack([mido.MetaMessage("track_name", name="MELODY")])
    for beat in range(72):
        note = pitch + beat % 4 + 7 * (24 <= beat < 48)
        melody.append(mido.Message("note_on", note=note))
        melody.append(mido.Message("note_off", note=note, time=480))
    mido.MidiFile(tracks=[melody]).save(path)
    path.with_suffix(".lab").write_text("0\t12\tverse\n12\t24\tchorus\n24\t36\tverse\n")


def synthesize_speech():
    """Return 3 s of a buzz that swells three times a second, as vowels do."""
    t = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    return 0.3 * signal.sawtooth(2 * np.pi * 140 * t) * np.sin(3 * np.pi * t) ** 2


@pytest.mark.skipif(
    not (shutil.which("fluidsynth") and SOUNDFONT.exists()), reason="needs fluidsynth and TimGM6mb"
)
def test_build_weights_writes_every_shipped_network(
    cli, tmp_path, monkeypatch, song_samples, song_file
):
    monkeypatch.chdir(tmp_path)
    for directory in ("midi", "voice", "recordings", "forms/references"):
        Path(directory).mkdir(parents=True)
    # By the hashes of their names, the first goes into `annotated` and the second into `listened`.
    for pitch, name in enumerate(("tango", "jig", "held"), start=60):
        write_midi_song(Path("midi", f"{name}.mid"), pitch)
    soundfile.write("voice/talk.wav", synthesize_speech(), SAMPLE_RATE)
    soundfile.write("recordings/band.wav", song_samples[: 20 * SAMPLE_RATE], SAMPLE_RATE)
    write_reference(Path("forms/references/form.jams"))

    status, _, errors = cli(
        "build-weights",
        *f"midi -o out --soundfont {SOUNDFONT} --composed 1 --steps 2 --licence CC0-1.0".split(),
        *"--voice voice --recordings recordings --forms forms --held-out hel*".split(),
    )

    assert status == 0, errors
    built = {file.stem: file for file in Path("out/weights").glob("*.safetensors")}
    assert built.keys() == {file.stem for file in SHIPPED.glob("*.safetensors")}
    assert [parse_song_id(track.id) for track in list_tracks("out/valid")] == ["held"]
    assert Path("out/banks/voice.npz").exists()
    (composed,) = Path("out").glob("*/references/composed-*.jams")
    assert msaf_skip.load(composed).labels == SECTION_LABELS
    cards = {name: open_weights(find_detector(name), file).card for name, file in built.items()}
    assert "recording-band" in cards["structure-nn"].song_ids
    for name, card in cards.items():
        assert card.licence == "CC0-1.0"
        assert "held" not in card.song_ids
        result = msaf_skip.segment(song_file, algorithm=name, weights=built[name])
        assert result.duration == pytest.approx(40)
