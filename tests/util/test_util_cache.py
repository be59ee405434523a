from msaf_skip.util import cache


def test_hash_code_changes_with_source_or_graph_of_named_subpackage(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path)

    def hash_after_edit(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
        cache.hash_package.cache_clear()
        return cache.hash_code.__wrapped__("detectors")

    initial = hash_after_edit("detectors/run.py")
    assert hash_after_edit("report/build.py") == initial
    edited = ["detectors/structure/inference.py", "detectors/graphs/form.onnx", "segmentation.py"]
    assert len({initial, *map(hash_after_edit, edited)}) == 4
