"""Fine-tune the paper's network on your annotations, and use the new weights.

    python examples/train_on_your_own_data.py [DIRECTORY]

DIRECTORY holds at least four recordings, each with a label file of the same name.
Without one, it generates four songs and trains only briefly. It writes to example_output/train/.
"""

import sys
from pathlib import Path

import msaf_skip
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.generated import generate_dataset
from msaf_skip.training.validation import hold_out, validate

OUT = Path("example_output/train")
ALGORITHM = "audio-nn-finetune"


def main(directory=None):
    source = Path(directory or generate_dataset(OUT / "generated", n_songs=4))
    dataset = OUT / "datasets" / source.resolve().name
    for error in msaf_skip.import_dataset("lab", source, dataset, overwrite=True).failures:
        print(f"Not imported: {error}")

    tracks = [track for track in list_tracks(dataset) if track.audio]
    training, held_out = hold_out(tracks, share=0.25)
    weights = OUT / "mine.safetensors"
    msaf_skip.train(training, ALGORITHM, weights, steps=None if directory else 10)

    narrow, wide, count = validate(held_out, ALGORITHM, weights)
    print(f"Inner F on {count} held-out songs: {narrow:.3f} at 0.5 s, {wide:.3f} at 3 s")

    # In MSAF: msaf.process(song, boundaries_id=ALGORITHM, config={"weights": weights})
    result = msaf_skip.segment(held_out[0].audio, algorithm=ALGORITHM, weights=weights)
    print(f"{held_out[0].id}: {result.times.round(1).tolist()}")
    print(f"{weights} trained on {result.provenance['trained_on']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
