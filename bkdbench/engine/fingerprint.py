"""A digest of the code behind a method, so that an edit never serves old results."""

import ast
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from bkdbench import IMPORTED_AT
from bkdbench.api import Spec
from bkdbench.data.hashing import digest, file_digest

MAIN_LIBRARIES = ("numpy", "scikit-learn", "sentence-transformers", "textblob", "tokenizers", "torch", "transformers")

_STDLIB = Path(sysconfig.get_path("stdlib"))
_VERSIONED = {"sklearn", *(name.replace("-", "_") for name in MAIN_LIBRARIES)}


@cache
def version(distribution: str) -> str:
    return next((found.version for found in metadata.distributions(name=distribution)), "absent")


def source_digest(spec: Spec[Any]) -> str | None:
    """Of the modules that define the factory and the options, and of those that they import, libraries aside.

    None if files do not decide what the factory does: it holds values of its own, it was typed in a notebook or a
    script, or a file has changed since Python may have loaded it.
    """
    factory = spec.factory
    plain = inspect.isclass(factory) or (inspect.isfunction(factory) and not factory.__defaults__)
    if not plain or "<locals>" in factory.__qualname__:
        return None
    roots = {factory.__module__, spec.options.__module__}
    if "__main__" in roots or not all(map(_source_file, roots)):
        return None
    files = _reachable(roots)
    if any(path.stat().st_mtime > IMPORTED_AT for path in files.values()):
        return None
    return digest([factory.__qualname__, {module: file_digest(path) for module, path in files.items()}])


@cache
def modules_digest(module: str) -> str:
    """Of one of bkdbench's own modules that decides a stage's output, and of those that it imports."""
    return digest({name: file_digest(path) for name, path in _reachable({module}).items()})


def _reachable(roots: set[str]) -> dict[str, Path]:
    own = {"bkdbench", *(root.partition(".")[0] for root in roots)}
    files, waiting = {}, list(roots)
    while waiting:
        module = waiting.pop()
        package = module.partition(".")[0]
        if module in files or package in _VERSIONED or not (path := _source_file(module)):
            continue
        if package in own or not _is_library(path):
            files[module] = path
            waiting += _imports(module, path, path.stat().st_mtime)
    return files


def _is_library(path: Path) -> bool:
    """Told by the folder's name, since libraries also come from the user's folder, the system's and `.pth` files."""
    return path.is_relative_to(_STDLIB) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _source_file(module: str) -> Path | None:
    """Found without importing anything, since a method imports its heavy modules late."""
    package, *inner = module.split(".")
    if loaded := getattr(sys.modules.get(module), "__file__", None):
        candidates: Iterable[Path] = [Path(loaded)]
    else:
        try:
            spec = importlib.util.find_spec(package)
        except ValueError:  # a module that was made in memory
            return None
        if spec is None:
            return None
        stems = [Path(folder, *inner) for folder in spec.submodule_search_locations or []]
        candidates = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
        if not stems and not inner and spec.origin:
            candidates = [Path(spec.origin)]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


@cache
def _imports(module: str, path: Path, _modified: float) -> list[str]:
    """The names that could be modules, in every import statement of a file."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]

    def names(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))

    return [name for node in ast.walk(ast.parse(path.read_bytes())) for name in names(node)]
