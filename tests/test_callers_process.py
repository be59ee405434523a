"""Side effects on the caller's process. Each test starts a new interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import msaf_skip

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


def run_program(code, song_file):
    """Run with every thread that the libraries would start, in the directory of ``song.wav``."""
    environment = {key: value for key, value in os.environ.items() if "_NUM_THREADS" not in key}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    command = [sys.executable, "-c", code]
    subprocess.run(command, cwd=song_file.parent, env=environment, check=True, timeout=180)


def test_segment_in_forked_child_gives_same_result(song_file):
    code = """
import multiprocessing
import msaf_skip

before = msaf_skip.segment("song.wav")
with multiprocessing.get_context("fork").Pool(1) as pool:
    after = pool.apply_async(msaf_skip.segment, ["song.wav"]).get(60)
assert after.to_dict() == before.to_dict()
"""
    run_program(code, song_file)


def test_segment_leaves_no_threads_torch_or_random_state_change(song_file):
    code = """
import os, pickle, random, sys, time
import numpy, scipy.linalg  # Each starts the threads of its BLAS as it loads
import msaf_skip

def get_state():
    threads = set(os.listdir("/proc/self/task"))
    return threads, pickle.dumps((random.getstate(), numpy.random.get_state()))

threads, random_state = get_state()
for algorithm in ("structure-nn", "audio-nn-finetune", "baseline"):
    msaf_skip.segment("song.wav", algorithm=algorithm)
deadline = time.monotonic() + 5  # A thread that was joined is still listed for a moment
while get_state()[0] - threads and time.monotonic() < deadline:
    time.sleep(0.05)
assert not get_state()[0] - threads
assert get_state()[1] == random_state
assert "torch" not in sys.modules
"""
    run_program(code, song_file)


@pytest.mark.parametrize(
    ("imports", "environment", "expected"),
    [
        ("import onnxruntime", {}, "1"),
        ("import msaf_skip, onnxruntime", {"MSAF_SKIP_HOOK": "0"}, "1"),
        ("import onnxruntime", {"MSAF_SKIP_HOOK": "0"}, "None"),
        ("import msaf_skip, onnxruntime", {"ORT_DISABLE_TELEMETRY": "0"}, "0"),
    ],
)
def test_import_onnxruntime_telemetry_is_disabled_before_it_loads(
    tmp_path, imports, environment, expected
):
    # A stub, since the real module would contact its server in the cases with telemetry on.
    (tmp_path / "onnxruntime.py").write_text("import os; print(os.getenv('ORT_DISABLE_TELEMETRY'))")
    hook_directory = Path(msaf_skip.__file__).parent / "plugin"
    code = f"import site; site.addsitedir({str(hook_directory)!r}); {imports}"
    inherited = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=inherited | environment, text=True
    )
    assert output.strip() == expected


def test_main_calls_in_jupyter_kernel_without_ipywidgets_succeed(dataset, tmp_path):
    jupyter_client = pytest.importorskip("jupyter_client")
    cells = """
import sys; sys.modules["ipywidgets"] = None; import msaf_skip, msaf, pandas
msaf_skip.segment("dataset/audio/one.wav")
msaf_skip.segment(skip_profile="dataset/skip_profiles/one.csv", algorithm="skipprofile-nn")
plays = pandas.DataFrame({"track_id": "one", "ms_played": range(0, 40_000, 20)})
plays = plays.assign(duration_ms=40_000, reason_end="fwdbtn"); plays.to_csv("plays.csv")
msaf_skip.make_profiles(plays)
msaf_skip.write_profiles("plays.csv", "all.parquet")
assert msaf_skip.open_catalogue("all.parquet").profile("one").listeners[0] == 2000
msaf_skip.find_losses("all.parquet")
msaf_skip.analyse_behavior("plays.csv", "behavior")
msaf_skip.table1("dataset", "table", algorithms=["baseline"], n_jobs=2)
msaf_skip.write_report("dataset/audio/one.wav", "report")
assert msaf.process("dataset/audio/one.wav", boundaries_id="ten")[0][1] == 10
"""
    manager, client = jupyter_client.manager.start_new_kernel(
        kernel_name="python3", cwd=str(tmp_path), startup_timeout=120
    )
    try:
        for cell in cells.strip().splitlines():
            messages = []
            client.execute_interactive(cell, timeout=180, output_hook=messages.append)
            # Unlike the reply, these also report an error in displaying the cell's value.
            errors = [message["content"] for message in messages if message["msg_type"] == "error"]
            assert not errors, cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
