"""Every Python name that the user docs and examples of 0.2.0 show is still at its path."""

from pkgutil import resolve_name

import pytest

NAMES_BY_MODULE = {
    "": "segment Segmentation load cut write_rekordbox write_report MsafSkipError import_dataset "
    "table1 read_table1 train make_profiles write_profiles open_catalogue SkipProfile find_losses "
    "analyse_behavior sessions __version__",
    ".behavior.findings": "Behavior",
    ".cli": "main",
    ".cluster": "connect",
    ".datasets.importing": "Imported",
    ".datasets.layout": "list_tracks Track",
    ".datasets.simulated": "simulate_dataset",
    ".evaluation.result": "Table1",
    ".generated": "generate_dataset",
    ".logs.tally": "Tally",
    ".report.build": "Report",
    ".report.losses": "Losses",
    ".reproduce": "reproduce",
    ".segmentation": "Curve",
    ".sessions": "Evaluation Model Paper average_accuracy evaluate load_model predict read_export "
    "save_model train write_submission",
    ".skips.catalogue": "Catalogue",
    ".skips.detrend": "surge_scores trend detrend",
    ".skips.losses": "Trend.of section_losses",
    ".skips.profile": "read_profile write_profile",
    ".skips.simulate": "Settings song_hazard sample_plays",
    ".skips.simulate_log": "song_plays write_log",
    ".training.validation": "hold_out validate",
}


@pytest.mark.parametrize("module", NAMES_BY_MODULE, ids=lambda module: f"msaf_skip{module}")
def test_documented_names_resolve(module):
    for name in NAMES_BY_MODULE[module].split():
        assert resolve_name(f"msaf_skip{module}:{name}") is not None
