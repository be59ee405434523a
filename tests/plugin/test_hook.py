"""Importing MSAF in a new interpreter, with and without the .pth file."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from msaf_skip import MsafSkipError
from msaf_skip.plugin.host import load_msaf


def run_python(code, hook="1", **environment):
    environment = os.environ | {"MSAF_SKIP_HOOK": hook, **environment}
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def test_pth_file_unrelated_program_imports_nothing_and_can_be_disabled():
    code = (
        "import sys;"
        "assert not {'msaf_skip', 'msaf', 'numpy'} & set(sys.modules);"
        "print('MsafSkipFinder' in str(sys.meta_path))"
    )
    assert [run_python(code, hook).stdout.strip() for hook in "10"] == ["True", "False"]


def test_import_msaf_alone_registers_detectors_without_torch(song_file):
    process = run_python(
        "import importlib.util, sys; importlib.util.find_spec('msaf');"
        "from msaf import process; import msaf_skip;"
        f"print(process({str(song_file)!r}, boundaries_id='baseline')[0].tolist());"
        "assert 'torch' not in sys.modules"
    )
    assert json.loads(process.stdout) == [0, 12, 24, 36, 40]


def test_unpickle_patched_function_without_hook_registers_detectors(msaf):
    code = (
        f"import pickle; pickle.loads({pickle.dumps(msaf.run.process_track)!r});"
        "import msaf; assert 'baseline' in msaf.get_all_boundary_algorithms()"
    )
    run_python(code, hook="0")


def test_process_msaf_ids_equal_unpatched_results_and_scores(msaf, dataset):
    audio = str(dataset / "audio" / "one.wav")
    calls = [("sf", None), ("foote", "fmc2d"), ("olda", None)]
    program = f"""
results = []
for boundaries_id, labels_id in {calls!r}:
    arguments = dict(boundaries_id=boundaries_id, labels_id=labels_id, feature="pcp")
    times, labels = msaf.process({audio!r}, **arguments)
    scores = msaf.eval.process({audio!r}, **arguments).iloc[0].filter(regex="^(Hit|PW|S)")
    results.append([times.tolist(), list(map(int, labels)), list(map(float, scores))])
"""
    patched = {"msaf": msaf}
    exec(program, patched)
    for file in [*dataset.glob("estimations/*.jams"), *Path.cwd().glob(".features*")]:
        file.unlink()
    # MSAF 0.1.80 cannot run without the first lines.
    process = run_python(
        f"""
import json, sys, librosa, scipy.signal
scipy.inf = float("inf"); scipy.signal.gaussian = scipy.signal.windows.gaussian
import msaf
if msaf.__version__ == "0.1.80":
    matrix = librosa.segment.recurrence_matrix
    librosa.segment.recurrence_matrix = lambda x, k, **rest: matrix(x, k=int(k), **rest)
assert "msaf_skip" not in sys.modules
{program}
print(json.dumps(results))
import msaf_skip
assert "ten" in msaf.get_all_boundary_algorithms()""",
        hook="0",
    )
    assert patched["results"] == json.loads(process.stdout)


@pytest.mark.parametrize("version", ["0.1.84", "0.2.0", "1.1.0"])
def test_import_msaf_unsupported_version_warns_and_load_msaf_raises(
    msaf, tmp_path, monkeypatch, version
):
    (tmp_path / "site" / "msaf").mkdir(parents=True)
    (tmp_path / "site" / "msaf" / "__init__.py").write_text(f"__version__ = {version!r}")
    message = f"cannot add its algorithms to MSAF {version}; install MSAF 0.1.80, 0.3 or 1.0"
    code = f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); import msaf"
    assert message in run_python(code).stderr
    monkeypatch.setattr(msaf, "__version__", version)
    with pytest.raises(MsafSkipError, match=message):
        load_msaf()


def test_import_msaf_numba_compilation_excludes_other_processes(msaf, tmp_path):
    # flock also excludes another descriptor of the same process.
    code = """
import os, pathlib, filelock, msaf, numba.extending

def is_locked():
    (path,) = pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).glob("librosa*")
    try:
        with filelock.FileLock(path / "numba.lock", blocking=False):
            return False
    except filelock.Timeout:
        return True

states = []
numba.extending.overload(os.getpid)(lambda: states.append(is_locked()) or (lambda: 0))
numba.njit(lambda: os.getpid())()
assert states and all(states)
assert not is_locked()
"""
    run_python(code, NUMBA_CACHE_DIR=str(tmp_path / "numba"))
