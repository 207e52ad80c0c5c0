"""A benchmark harness for textual backdoors. These functions do the same jobs as the commands."""

import importlib
import time
from typing import TYPE_CHECKING, Any

IMPORTED_AT = time.time()
"""A plugin's file that is newer than this may differ from the code that Python holds."""

if TYPE_CHECKING:
    from bkdbench.engine.jobs import defend, matrix, plan, poison
    from bkdbench.engine.scan import scan
    from bkdbench.engine.store import Store
    from bkdbench.registry import Registry
    from bkdbench.results.check import check
    from bkdbench.results.folder import report
    from bkdbench.toolkit.tables import read_texts

__all__ = ["Registry", "Store", "check", "defend", "matrix", "plan", "poison", "read_texts", "report", "scan"]

_HOMES = {
    "Registry": "registry",
    "Store": "engine.store",
    "read_texts": "toolkit.tables",
    "report": "results.folder",
    "check": "results.check",
    "scan": "engine.scan",
}


def __getattr__(name: str) -> Any:
    """Imports late, so that `--help` is quick."""
    if name in ("api", "testing", "tracking", "trojan"):
        return importlib.import_module(f"bkdbench.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'bkdbench' has no attribute '{name}'")
    return getattr(importlib.import_module(f"bkdbench.{_HOMES.get(name, 'engine.jobs')}"), name)
