"""SHA-256 digests of values, files and folders."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any


def digest(value: object) -> str:
    """Of a JSON-like value, which may hold dataclasses."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_fields).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Of a file, or of the names and content of a folder's files, hidden ones aside."""
    if path.is_dir():
        return digest({child.name: file_digest(child) for child in path.iterdir() if not child.name.startswith(".")})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fields(value: Any) -> list[object]:
    return [getattr(value, field.name) for field in dataclasses.fields(value)]
