"""Compare the CPU time of `import lab` with that of the jams library, and of copying the files.

python benchmarks/import_speed.py DIRECTORY_OF_LAB_FILES
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import jams
import mir_eval

from msaf_skip.datasets.importing import import_dataset

REPEAT_COUNT = 3


def convert_with_msaf_skip(source: Path, output_directory: Path) -> None:
    import_dataset("lab", source, output_directory)


def convert_with_jams(source: Path, output_directory: Path) -> None:
    for path in source.rglob("*.lab"):
        intervals, labels = mir_eval.io.load_labeled_intervals(str(path))
        annotation = jams.Annotation("segment_open")
        for (start, end), label in zip(intervals, labels, strict=True):
            annotation.append(time=start, duration=end - start, value=label)
        document = jams.JAMS([annotation], file_metadata={"duration": intervals.max()})
        document.save(str(output_directory / f"{path.stem}.jams"))


def copy_files(source: Path, output_directory: Path) -> None:
    for path in source.rglob("*.lab"):
        shutil.copyfile(path, output_directory / path.name)


def main(source: Path) -> None:
    min_seconds = dict.fromkeys(
        (convert_with_msaf_skip, convert_with_jams, copy_files), float("inf")
    )
    for _ in range(REPEAT_COUNT):
        for method in min_seconds:
            with tempfile.TemporaryDirectory() as output_directory:
                start = time.process_time()
                method(source, Path(output_directory))
                min_seconds[method] = min(min_seconds[method], time.process_time() - start)
    print(f"{len(list(source.rglob('*.lab')))} files, minimum of {REPEAT_COUNT} runs")
    for method, seconds in min_seconds.items():
        ratio = seconds / min_seconds[convert_with_msaf_skip]
        print(f"{method.__name__:22} {seconds:6.2f} s  {ratio:5.2f} times msaf_skip")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
