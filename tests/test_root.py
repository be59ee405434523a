import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import msaf_skip
from msaf_skip import sessions


def parse_stub():
    """Return the relative module of each name that `__init__.pyi` exports."""
    tree = ast.parse(Path(msaf_skip.__file__).with_suffix(".pyi").read_text("utf-8"))
    return {alias.name: f".{node.module or ''}" for node in tree.body for alias in node.names}


def test_dir_equals_names_of_stub():
    assert sorted(parse_stub()) == dir(msaf_skip)


@pytest.mark.parametrize(("name", "module"), parse_stub().items())
def test_getattr_returns_object_that_stub_names(name, module):
    assert getattr(msaf_skip, name) is getattr(import_module(module, "msaf_skip"), name)


def test_getattr_unknown_name_raises():
    with pytest.raises(AttributeError, match="segmnet"):
        msaf_skip.segmnet  # noqa: B018


def test_import_and_dir_load_no_numpy():
    code = "import sys, msaf_skip; dir(msaf_skip); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def list_public_callables():
    """Return what users call, by name: functions, the classes that they build, and methods."""
    members = {name: getattr(msaf_skip, name) for name in msaf_skip.__all__}
    members |= {f"sessions.{name}": getattr(sessions, name) for name in sessions.__all__}
    for name in ("MsafSkipError", "sessions.Evaluation"):  # Users only receive these
        del members[name]
    for owner in (msaf_skip.Segmentation, msaf_skip.SkipProfile):
        names = (name for name in vars(owner) if not name.startswith("_"))
        members |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in names}
    return {name: member for name, member in members.items() if callable(member)}


PUBLIC = list_public_callables()
# These pass further keywords to a class. Each has its required arguments and one such keyword.
KEYWORD_FORWARDERS = {
    "Segmentation.from_boundaries": (([5], 10), "algorithm"),
    "write_profiles": (("plays.csv", "out"), "track_column"),
    "sessions.evaluate": (("log.csv",), "date_format"),
    "analyse_behavior": (("plays.csv", "out"), "track_column"),
}


def list_parameters(name):
    return [key for key in inspect.signature(PUBLIC[name]).parameters if key != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_callable_misspelt_keyword_gets_suggestion(name):
    kinds = [parameter.kind for parameter in inspect.signature(PUBLIC[name]).parameters.values()]
    if name in KEYWORD_FORWARDERS and inspect.Parameter.VAR_KEYWORD in kinds:
        arguments, keyword = KEYWORD_FORWARDERS[name]
        with pytest.raises(TypeError, match=f"Did you mean '{keyword}'"):
            PUBLIC[name](*arguments, **{keyword + keyword[-1]: None})
        return
    assert inspect.Parameter.VAR_KEYWORD not in kinds
    for option in list_parameters(name):
        with pytest.raises(TypeError, match=f"Did you mean '{option}'"):
            PUBLIC[name](**{option + option[-1]: None})


@pytest.mark.parametrize("name", PUBLIC)
def test_public_callable_docstring_has_parameters_returns_and_example(name):
    _, *parts = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(PUBLIC[name]), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    listed = sections.get("Parameters") or sections.get("Attributes", "")
    terms = re.findall(r"^[^\s:][^:\n]*", listed, flags=re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(terms))) == set(list_parameters(name))
    if inspect.signature(PUBLIC[name]).return_annotation is not None:
        assert sections["Returns"].strip()
    assert ">>> " in sections["Examples"]
