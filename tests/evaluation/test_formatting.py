import shutil
import subprocess
from dataclasses import replace

import pytest

from msaf_skip import table1
from msaf_skip.evaluation.formatting import format_footnotes, format_latex
from msaf_skip.evaluation.result import LeftOut

NAMES = [r"[a]_b^c~\d & 5% {#$}", "*Schlüter β≥2 Wałęsa đ «日本» 🎵\x07"]


@pytest.fixture(scope="module")
def table(shared_dataset, tmp_path_factory):
    """A table with special characters, training overlap, an excluded track and a warning."""
    result = table1(
        shared_dataset,
        tmp_path_factory.mktemp("table"),
        algorithms={"skipprofile-nn": "skipprofile-nn", **dict.fromkeys(NAMES, "baseline")},
        note="".join(map(chr, [*range(0x250), *range(0x2010, 0x2030)])),
        n_jobs=1,
    )
    return replace(
        result,
        summary=result.summary.assign(n_in_training=[2, 0, 0]),
        per_track=result.per_track.assign(in_training=[True, False, False] * 2),
        left_out=[LeftOut("track", "three", "three.jams: invalid JSON", failed=True)],
        warnings=["one.txt: line 3 is not a time"],
    )


def test_format_latex_omits_diagnostics_that_other_formats_keep(table):
    latex = format_latex(replace(table, note=""))
    for diagnostic in ("three.jams", "one.txt", "(!)"):
        assert diagnostic in " ".join(format_footnotes(table))
        assert diagnostic not in latex
    assert "Licence" not in latex and "trained on: nothing" not in latex
    assert r"{skipprofile-nn}$^\dagger$" in latex and r"Schl\"{u}ter $\beta$" in latex
    assert "1 of the data set's tracks is excluded" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_format_latex_with_special_characters_compiles(table, tmp_path):
    (tmp_path / "table1.tex").write_text(format_latex(table), encoding="utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table1}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0, result.stdout.decode(errors="replace")[-1000:]
