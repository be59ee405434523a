"""Find and label a song's sections, then save, cut, plot and sonify them.

    python examples/segment_a_song.py [SONG]

Without a song, it generates one. It writes to example_output/segment/.
"""

import sys
from pathlib import Path

import msaf_skip
from msaf_skip.generated import generate_dataset

OUTPUT_DIRECTORY = Path("example_output/segment")


def main(song=None):
    song = Path(
        song or next(generate_dataset(OUTPUT_DIRECTORY / "generated", n_songs=1).glob("audio/*"))
    )
    result = msaf_skip.segment(song)

    for (start, end), letter, label in zip(
        result.intervals, result.letters, result.labels, strict=True
    ):
        print(f"{start:7.2f} {end:7.2f}  {letter}  {label}")

    result.save(OUTPUT_DIRECTORY / f"{song.stem}.lab")
    msaf_skip.cut(song, OUTPUT_DIRECTORY, sections=result, preview=15)
    result.plot().figure.savefig(OUTPUT_DIRECTORY / f"{song.stem}.png")
    result.sonify(path=OUTPUT_DIRECTORY / f"{song.stem}.clicks.wav")
    print(f"The labels, the preview, the plot and the sonification are in {OUTPUT_DIRECTORY}")


if __name__ == "__main__":
    main(*sys.argv[1:])
