import numpy as np

from msaf_skip.skips.profile import read_profile


def test_simulate_command_rerun_replaces_only_simulated_profiles(cli, dataset):
    real, simulated = (dataset / f"skip_profiles/{stem}.csv" for stem in ("one", "two"))
    simulated.unlink()
    real_bytes = real.read_bytes()
    assert "Kept 1" in cli("simulate", dataset)[1]
    first = simulated.read_bytes()
    assert "Wrote 1" in cli("simulate", dataset, "--seed", 1)[1]
    assert (real.read_bytes(), simulated.read_bytes() != first) == (real_bytes, True)
    simulated.write_text("time,skips\n0.0,1\n")
    assert "Kept 2" in cli("simulate", dataset, "--seed", 2)[1]
    assert "Wrote 2" in cli("simulate", dataset, "--overwrite")[1]
    assert real.read_bytes() != real_bytes


def test_simulate_command_rerun_replaces_only_simulated_log(cli, shared_dataset, tmp_path):
    log = tmp_path / "plays.csv"
    arguments = [
        "simulate",
        shared_dataset,
        "--events",
        log,
        "--min-streams",
        50,
        "--max-streams",
        50,
    ]
    log.write_text("real plays")
    status, _, errors = cli(*arguments)
    assert (status, log.read_text()) == (1, "real plays")
    assert "--overwrite" in errors
    assert cli(*arguments, "--overwrite")[0] == 0
    first = log.read_bytes()
    assert cli(*arguments, "--seed", 1)[0] == 0
    assert log.read_bytes() != first


def test_simulate_command_height_flags_scale_surges(cli, dataset):
    variation = []
    for height in (0, 5):
        flags = ["--min-height", height, "--max-height", height, "--min-streams", 1e7]
        assert cli("simulate", dataset, "--overwrite", "-j", 1, *flags)[0] == 0
        skips = read_profile(dataset / "skip_profiles" / "one.csv").skips
        variation.append(np.diff(np.log(skips[100:350].reshape(-1, 10).sum(axis=1))).std())
    assert variation[1] > 1.5 * variation[0]
