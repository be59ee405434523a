"""The import hook that patches MSAF. Both `import msaf_skip` and msaf_skip_hook.pth install it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


class MsafSkipFinder:
    """Finds MSAF through the other finders, and replaces its loader with one that patches it."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "msaf":
            return None
        # The .pth file's finder has the same name, and delegates to this one.
        finders = [
            finder for finder in sys.meta_path if getattr(finder, "__name__", "") != cls.__name__
        ]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec and isinstance(spec.loader, SourceFileLoader) and spec.submodule_search_locations:
            spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from msaf_skip.plugin import patches

        patches.prepare_import(module)
        super().exec_module(module)
        patches.apply_patches(module)


def install_hook() -> None:
    """Patch MSAF when it is imported, or now if it already has been."""
    sys.meta_path.insert(0, MsafSkipFinder)
    if "msaf" in sys.modules:
        from msaf_skip.plugin import patches

        patches.apply_patches(sys.modules["msaf"])
