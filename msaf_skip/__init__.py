"""Music structure analysis from audio and from listeners' skips, as an MSAF plugin.

Each name loads its module on first use, so that importing the package is fast.

Examples
--------
>>> import msaf_skip
>>> result = msaf_skip.segment("song.mp3")  # doctest: +SKIP
>>> result.save("song.json")  # doctest: +SKIP
"""

import os
from importlib.util import find_spec

import lazy_loader

from msaf_skip.plugin import hook

# Without this, importing ONNX Runtime stores a device id and starts a thread that reports to
# Microsoft. It reads the variable only then, so msaf_skip_hook.pth imports this module before it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
if find_spec("xgboost") is None:  # Otherwise `help` and `import *` would fail without the extra
    __all__.remove("sessions")


def __dir__() -> list[str]:
    return list(__all__)


hook.install_hook()
