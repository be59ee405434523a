"""Score a method of your own beside our networks and MSAF's algorithms, on the same songs.

    python examples/benchmark_beside_msaf.py [DATASET]

DATASET has audio/ and references/. Without one, it generates two songs. It writes to
example_output/benchmark/, and a second run reuses the estimates there.
"""

import sys
from pathlib import Path

import librosa

from msaf_skip import table1
from msaf_skip.generated import generate_dataset

OUTPUT_DIRECTORY = Path("example_output/benchmark")
ALGORITHMS = ["baseline", "foote", "olda", "audio-nn-finetune", "structure-nn"]


def split_into_quarters(path):
    """A placeholder for your method, which returns times in seconds and, optionally, labels."""
    duration = librosa.get_duration(path=path)
    return [duration * index / 4 for index in range(5)], ["intro", "verse", "chorus", "outro"]


def main(dataset=None):
    note = "" if dataset else "Generated songs, like those that our networks trained on."
    dataset = dataset or generate_dataset(OUTPUT_DIRECTORY / "generated", n_songs=2)
    table = table1(
        dataset, OUTPUT_DIRECTORY, algorithms=[*ALGORITHMS, split_into_quarters], note=note
    )

    scores = table.summary.query("level == 'structural'").set_index("algorithm")
    columns = ["HR.5F", "HR3F", "inner_0.5F", "inner_3F", "label_accuracy"]
    print(scores[columns].sort_values("HR3F", ascending=False).round(3))
    pairs = table.comparisons.query("level == 'structural' and score == 'HR3F' and better != ''")
    print(f"{len(pairs)} pairs of rows differ significantly in HR3F: see comparisons.csv")
    for omission in table.left_out:
        print(omission)
    print(f"{note}\nThe whole table, with intervals, is {OUTPUT_DIRECTORY / 'table1.md'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
