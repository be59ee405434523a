"""What speed.py times.

A job is Python, run in a warm process, or after "$ " a cold command. OUT is a new path each time.
"""

from typing import NamedTuple


class Target(NamedTuple):
    """At most `times` the time of the baseline jobs, `plus` seconds; and at most `gb` of memory."""

    times: float = 0
    plus: float = 0
    gb: float = 0


class Comparison(NamedTuple):
    input: str
    job: str
    baseline: tuple[str, ...] = ()
    target: Target | None = None
    rounds: int = 1
    baseline_name: str = ""
    is_sample: bool = False
    """Of a case's samples, only the one with the median ratio is printed."""


class Case(NamedTuple):
    """`inputs` calls speed_inputs.py. `setup` imports and warms up, untimed."""

    title: str
    inputs: str
    setup: str
    rows: list[Comparison]
    clock: str = ""
    """The only clock that makes sense for this case, if there is one."""


SONG = "4-minute MP3"
READ = 'soundfile.read("song.mp3")'
SEGMENT = 'segment("song.mp3")'
RELEASED = "msaf-skip-0.1.0"
NUMPY = '$ python -c "import numpy"'
TORCH = '$ python -c "import torch"'
WARM_SEGMENT = f"import soundfile; from msaf_skip import segment; {SEGMENT}"


def build_quick_cases(scale: float, has_release: bool) -> dict[str, Case]:
    # Shorter songs leave less work to distribute, so the batch's target is no easier for them.
    return {
        "start": build_start_case(),
        "commands": build_commands_case(has_release, rounds=1),
        "together": build_concurrency_case(),
        "batch": build_batch_case(max(round(100 * scale), 2), minutes=2),
    }


def build_cases(scale: float, has_release: bool) -> dict[str, Case]:
    def scale_size(size: int) -> int:
        return max(round(size * scale), 2)

    return {
        "start": build_start_case(),
        "commands": build_commands_case(has_release, rounds=3),
        "song": build_song_case(),
        "long": build_long_case(4 * scale_size(45)),
        "together": build_concurrency_case(),
        "batch": build_batch_case(scale_size(100), minutes=4),
        "dataset": build_dataset_case(scale_size(20)),
        "logs": build_logs_case(scale_size(20_000_000)),
        "training": build_training_case(scale_size(20)),
        "report": build_report_case(scale_size(20)),
        "sessions": build_sessions_case(scale_size(5_000)),
    }


def build_start_case() -> Case:
    python = ("$ python -c pass",)
    rows = [
        Comparison("The import hook", 'site.addsitedir("hook")', (), Target(plus=0.003), 5),
        Comparison("", "$ msaf-skip --help", python, Target(plus=0.3), 5),
        Comparison(SONG, "$ msaf-skip segment song.mp3", (READ,), Target(5.5), 3),
    ]
    return Case("Starting", "write_mp3(); write_hook()", f"import site; {WARM_SEGMENT}", rows)


def build_commands_case(has_release: bool, rounds: int) -> Case:
    """Each command that trains nothing, and that loaded torch in 0.1.0."""
    jobs = {
        "msaf-skip segment song.skips.csv": "A profile",
        "msaf-skip report song.mp3 -o OUT": SONG,
        "msaf-skip losses song.mp3 --catalogue three": SONG,
        "cp -al three OUT && msaf-skip weak-label OUT": "3 two-minute songs",
        "msaf-skip table1 three -a structure-nn -o OUT": "3 two-minute songs",
        "msaf-skip behavior days.parquet -o OUT": "2 songs, 200,000 plays",
        "msaf-skip demo --songs 1 -o OUT": "Nothing",
    }
    rows = [Comparison(given, f"$ {job}", (NUMPY,), None, rounds) for job, given in jobs.items()]
    if has_release:
        rows = [
            row._replace(
                baseline=(row.job.replace("msaf-skip", RELEASED),),
                target=Target(0.6),
                baseline_name="0.1.0",
            )
            for row in rows
        ]
    # Both sides' first runs would otherwise pay for reading their libraries from the disk.
    programs = ("msaf-skip", RELEASED) if has_release else ("msaf-skip",)
    setup = "import os; " + "; ".join(
        f"os.system('{program} report tiny.mp3 -o warmed-{program} >/dev/null')"
        for program in programs
    )
    return Case(
        "Cold commands",
        "write_mp3(); write_mp3('tiny', 20); write_dataset('three', 3); write_daily_log()",
        setup,
        rows,
    )


def build_concurrency_case() -> Case:
    """Two programs at once take as long as the slower one."""
    loop = "import msaf_skip; [msaf_skip.segment('song.mp3') for _ in range(4)]"
    rows = [
        Comparison(SONG, f"$ {job} & {job} && wait $!", (f"$ {job}",), Target(1.4), 2, "one alone")
        for program in ("msaf-skip segment song.mp3", f'python -c "{loop}"')
        for job in [f"taskset -c 0,1 {program}"]
    ]
    return Case("Two programs on two cores", "write_mp3()", "", rows, "wall")


def build_song_case() -> Case:
    ids = ["structure-skip-nn", "audio-nn-salami", "audio-nn-skip-profiles", "audio-nn-finetune"]
    jobs = [
        SEGMENT,
        'segment("song.mp3", hier=True)',
        *(f'segment("song.mp3", algorithm="{name}")' for name in (*ids, "baseline")),
        'msaf.process("music/song.mp3", boundaries_id="structure-nn")',
    ]
    clip = 'msaf.process("music/clip.mp3", boundaries_id="{}")'
    profile = 'segment(skip_profile="song.skips.csv", algorithm="skipprofile-nn")'
    in_msaf = "import msaf; msaf.process('music/song.mp3', boundaries_id='structure-nn')"
    rows = [
        Comparison(SONG, f'$ python -c "{in_msaf}"', ('$ python -c "import msaf"', SEGMENT)),
        *(Comparison(SONG, job, (READ,), Target(2.0), 3) for job in jobs),
        Comparison("Its samples", "segment(samples, sr)", (READ,), rounds=3),
        Comparison("Its profile", profile, ('pandas.read_csv("song.skips.csv")',), rounds=3),
        Comparison(
            "24-second MP3", 'segment("clip.mp3")', ('soundfile.read("clip.mp3")',), rounds=3
        ),
        Comparison(
            "24-second MP3", clip.format("structure-nn"), (clip.format("foote"),), Target(0.5)
        ),
    ]
    setup = (
        f"import msaf, pandas; {WARM_SEGMENT}; samples, sr = {READ}\n"
        'msaf.process("music/warm-up.mp3", boundaries_id="foote")'
    )
    return Case(
        "One song", "write_mp3(); write_mp3('clip', 24); write_mp3('warm-up', 12)", setup, rows
    )


def build_real_case(count: int) -> Case:
    """Real MP3s as they were published, with their own bit rates, tags and durations."""

    def compare_warm_call(title: str, file: str, max_ratio: float) -> Comparison:
        read = f'soundfile.read("{file}")'
        return Comparison(title, f'segment("{file}")', (read,), Target(max_ratio), 3)

    title = f"The median of {count} real MP3s"
    two_songs = compare_warm_call("Two of them in one file", "two.mp3", 2.4)
    rows = [
        *(
            compare_warm_call(title, f"real/{number}.mp3", 2.0)._replace(is_sample=True)
            for number in range(count)
        ),
        two_songs,
        two_songs._replace(job="$ msaf-skip segment two.mp3", target=Target(5.5)),
    ]
    setup = "import soundfile; from msaf_skip import segment; segment('two.mp3')"
    return Case("Real recordings", "link_recordings()", setup, rows)


def build_long_case(minutes: int) -> Case:
    read = 'sum(map(len, soundfile.blocks("long.mp3", 2**18)))'
    rows = [
        Comparison("40-minute MP3", 'segment("ten.mp3")', (SEGMENT,), Target(12), 2),
        Comparison(f"{minutes}-minute MP3", 'segment("long.mp3")', (read,), Target(gb=2)),
    ]
    inputs = f"write_repeated_mp3('ten', 10); write_repeated_mp3('long', {minutes // 4})"
    return Case("Long recordings", inputs, WARM_SEGMENT, rows)


def build_batch_case(count: int, minutes: int) -> Case:
    job = "$ taskset -c {} msaf-skip segment album -o OUT"
    songs = f"{count} MP3s of {minutes} minutes"
    row = Comparison(songs, job.format("0,1"), (job.format(0),), Target(1 / 1.8))
    inputs = f"write_album({count}, {60 * minutes})"
    in_python = "$ python -c \"import msaf_skip; list(msaf_skip.segment_files('album'))\""
    rows = [row, Comparison(songs, in_python, ("$ msaf-skip segment album",), Target(1), 2)]
    return Case("A directory of songs", inputs, "", rows, "wall")


def describe_tenth(count: int) -> str:
    return f"{max(count // 10, 1)} of them"


def build_dataset_case(count: int) -> Case:
    songs = f"{count} two-minute songs"
    per_song = ('[segment(file) for file in glob("many/audio/*")]',)
    process = 'msaf.process("many", boundaries_id="structure-nn", n_jobs=1)'
    template = 'table1("{}", "OUT", algorithms=["structure-nn", "audio-nn-finetune"], n_jobs=1)'
    builtins = 'table1("{}", "OUT", algorithms=ALGORITHMS, n_jobs=1)'
    scores = 'msaf.eval.process("many", boundaries_id="structure-nn", n_jobs=1)'
    rows = [
        Comparison(songs, process, per_song, baseline_name="`segment` on each"),
        Comparison(songs, scores, (process,), baseline_name="the row above"),
        Comparison(
            songs,
            template.format("many"),
            (template.format("few"),),
            Target(12),
            1,
            describe_tenth(count),
        ),
        Comparison(
            "A 24-second song, MSAF's four baselines",
            builtins.format("one"),
            ('run_msaf(Path("one"))',),
            Target(0.5),
            baseline_name="calling MSAF for each",
        ),
        Comparison(
            describe_tenth(count),
            "$ msaf-skip table1 few -a structure-nn -o OUT",
            ("$ msaf-skip segment few/audio -o OUT",),
        ),
    ]
    setup = (
        "from glob import glob; from table1_speed import *\n"
        "import msaf; from msaf_skip import segment\n"
        'table1("warm-up", "warmed", n_jobs=1); run_msaf(Path("warm-up"))'
    )
    inputs = (
        f"write_datasets({count}); write_dataset('one', 1, 24); write_dataset('warm-up', 1, 20)"
    )
    return Case("Data sets", inputs, setup, rows)


def build_logs_case(count: int) -> Case:
    template, group_by = (
        'write_profiles("{}", "OUT.parquet")',
        'count_with_duckdb(Path("{}"), os.cpu_count())',
    )
    plays, tenth, query = f"{count:,} plays", f"{count // 10:,} plays", "a bare GROUP BY"
    large = template.format("plays.parquet")
    rows = [
        Comparison(plays, large, (group_by.format("plays.parquet"),), Target(1.5, gb=4), 2, query),
        Comparison(
            plays, large, (template.format("tenth.parquet"),), Target(12), 2, "a tenth of them"
        ),
        Comparison(
            tenth, template.format("tenth.csv"), (group_by.format("tenth.csv"),), None, 2, query
        ),
        Comparison(
            tenth,
            "$ msaf-skip profiles tenth.parquet -o OUT",
            ('$ python -c "import duckdb, numpy"', group_by.format("tenth.parquet")),
            baseline_name=f"importing DuckDB, and {query}",
        ),
    ]
    setup = (
        "import os; from logs import Path, count_with_duckdb; from msaf_skip import write_profiles"
    )
    return Case("Listening logs", f"write_plays({count})", setup, rows)


def build_training_case(count: int) -> Case:
    songs = f"{count} two-minute songs"
    floor = (NUMPY,)
    reproduce = "$ msaf-skip reproduce --salami few --top100 one -a audio-nn-salami --steps 5"
    rows = [
        Comparison(songs, "$ msaf-skip import lab labels -o OUT", floor),
        Comparison(songs, "$ msaf-skip simulate many --overwrite", floor),
        Comparison(songs, "$ msaf-skip weak-label many", floor),
        Comparison(songs, "$ msaf-skip train many -a structure-nn --steps 20 -o OUT", (TORCH,)),
        Comparison(describe_tenth(count), f"{reproduce} -o OUT", (TORCH,)),
    ]
    return Case(
        "Training",
        f"write_datasets({count}); write_labels(); write_dataset('one', 1, 24)",
        "",
        rows,
    )


def build_report_case(count: int) -> Case:
    songs = f"{count} two-minute songs"
    many = ('[segment(file) for file in glob("many/audio/*")]',)
    write = 'write_report(["{}"], "OUT", n_jobs=1)'
    cold = ("$ msaf-skip segment song.mp3",)
    rows = [
        Comparison(SONG, write.format("song.mp3"), (SEGMENT,), rounds=2),
        Comparison(SONG, "$ msaf-skip report song.mp3 -o OUT", cold),
        Comparison(SONG, "$ msaf-skip losses song.mp3 --catalogue many", cold),
        Comparison(songs, write.format("many/audio"), many, baseline_name="segmenting them"),
        Comparison(songs, 'find_losses(["many"], n_jobs=1)', many, baseline_name="segmenting them"),
    ]
    setup = (
        "from glob import glob; from msaf_skip.report.build import write_report\n"
        f"from msaf_skip.report.losses import find_losses; {WARM_SEGMENT}"
    )
    return Case("Reports", f"write_mp3(); write_datasets({count})", setup, rows)


def build_sessions_case(count: int) -> Case:
    many, read = f"{count:,} sessions", "DuckDB's read"
    train = 'model = sessions.train("{}/log.csv")'
    predict = "--history few-sessions/history.csv --upcoming few-sessions/upcoming.csv"
    imports = ('$ python -c "import xgboost, duckdb"',)
    rows = [
        Comparison(
            many,
            train.format("sessions"),
            (train.format("few-sessions"),),
            Target(12),
            1,
            "a tenth of them",
        ),
        Comparison(
            many,
            'sessions.predict(model, "sessions/history.csv", "sessions/upcoming.csv")',
            ('time_duckdb_read(Path("sessions"))',),
            baseline_name=read,
        ),
        Comparison(
            "A tenth", "$ msaf-skip sessions train few-sessions/log.csv -o skips.model", imports
        ),
        Comparison(
            "A tenth", f"$ msaf-skip sessions predict skips.model {predict} -o OUT", imports
        ),
        Comparison(
            "A tenth",
            "$ msaf-skip sessions evaluate few-sessions/log.csv --method default --folds 2",
            imports,
        ),
    ]
    setup = "import xgboost; from sessions_scale import *; from msaf_skip import sessions"
    inputs = f"write_sessions('sessions', {count}); write_sessions('few-sessions', {count // 10})"
    return Case("Sessions", inputs, setup, rows)
