from pathlib import Path, PureWindowsPath

from msaf_skip.datasets.names import (
    assign_output_stems,
    assign_source_names,
    find_distinguishing_directories,
)


def test_assign_output_stems_duplicates_become_distinct():
    names = "a/01.mp3 b/01.mp3 b/x.wav b/X.mp3 c/a_01.mp3 y.wav y.WAV z.v2.ogg".split()
    stems = assign_output_stems([Path("/music", name) for name in names])
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert [stems[index] for index in (1, 2, 3, 7)] == ["b_01", "x.wav", "X.mp3", "z.v2"]


def test_assign_output_stems_unicode_forms_are_duplicates():
    stems = assign_output_stems([Path("/a/caf\u00e9.mp3"), Path("/b/cafe\u0301.mp3")])
    assert [stem[:2] for stem in stems] == ["a_", "b_"]


def test_find_distinguishing_directories_drives_are_components():
    directories = map(PureWindowsPath, ["C:/music", "D:/music", "//nas/share/music"])
    names = find_distinguishing_directories(list(directories))
    assert names == [["C", "music"], ["D", "music"], ["nasshare", "music"]]


def test_assign_output_stems_fixed_stem_is_kept_and_avoided():
    sources = [Path("/music/01.mp3"), Path("/music/a/01.mp3")]
    assert assign_output_stems(sources, {sources[1]: "01"}) == ["01.mp3", "01"]


def test_assign_source_names_names_only_directories_below_inputs_or_of_duplicates():
    paths = ["/music/lib/a/1.mp3", "/mnt/2.mp3", "/x/b/3.mp3", "/x/c/3.mp3"]
    names = assign_source_names(list(map(Path, paths)), ["/music/lib/**/*.mp3", *paths[1:]])
    assert names == ["a/1.mp3", "2.mp3", "b/3.mp3", "c/3.mp3"]
