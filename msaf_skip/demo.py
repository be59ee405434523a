"""The demo: the whole pipeline on generated songs. It needs no download and no system package."""

from pathlib import Path
from tempfile import TemporaryDirectory

from msaf_skip.evaluation.formatting import list_table_paths
from msaf_skip.evaluation.result import Table1
from msaf_skip.evaluation.table1 import table1
from msaf_skip.generated import generate_dataset
from msaf_skip.report.build import Report, write_report
from msaf_skip.util.files import is_directory, list_files
from msaf_skip.util.overwrite_guard import OverwriteGuard

NOTE = (
    "Generated songs and simulated listeners, from the generators that also made training data. "
    "This shows that the pipeline works, not how it does on real music."
)
_NOTE_FILE_NAME = "GENERATED.txt"


def run_demo(
    out_dir: Path,
    n_songs: int,
    *,
    seed: int = 0,
    algorithms: list[str] | None = None,
    overwrite: bool = False,
    n_jobs: int = 1,
) -> tuple[Table1, Report]:
    """Write a generated data set, its Table 1 and its report, replacing an earlier demo's."""
    dataset = out_dir / "generated-songs"
    previous_files = list_files(dataset) if is_directory(dataset) else []
    guard = OverwriteGuard([dataset], overwrite=overwrite)
    guard.check_writable(*previous_files, *list_table_paths(out_dir), out_dir / "index.html")
    with TemporaryDirectory() as temporary_directory:
        generated = generate_dataset(Path(temporary_directory), n_songs, seed=seed, n_jobs=n_jobs)
        for file in previous_files:
            guard.remove_own_output(file)
        guard.write_text(dataset / _NOTE_FILE_NAME, NOTE + "\n")
        for file in list_files(generated):
            guard.write_bytes(dataset / file.relative_to(generated), file.read_bytes())
    table = table1(
        dataset,
        out_dir,
        algorithms=algorithms,
        l_measure=False,
        note=NOTE,
        seed=seed,
        overwrite=overwrite,
        n_jobs=n_jobs,
    )
    return table, write_report(table, out_dir, overwrite=overwrite, n_jobs=n_jobs)
