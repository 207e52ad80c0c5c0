"""A results folder: one JSON file for each cell, which needs nothing from the store."""

import hashlib
import json
import tempfile
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from bkdbench.api import InputError
from bkdbench.results.record import SCHEMA_VERSION, Cell, Result


@dataclass(frozen=True)
class Report:
    results: list[Result]

    @property
    def cells(self) -> list[Cell]:
        return [result.cell for result in self.results]

    def to_json(self) -> str:
        cells = [cell.model_dump(mode="json") for cell in self.cells]
        return json.dumps({"schema_version": SCHEMA_VERSION, "cells": cells, "inversions": []}, indent=1)


def prepare(folder: Path) -> None:
    """Fails now, not after the training, if the folder cannot be written to."""
    try:
        (folder / "cells").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder / "cells").close()
    except OSError as error:
        raise InputError(f"Cannot write results to {folder}: {error.strerror}.") from error


def write(folder: Path, result: Result) -> None:
    """Names the file by its content, so a result replaces no other one. A repeat keeps the time that the work took."""
    content = result.model_dump_json(exclude={"cell": {"times"}})
    path = folder / "cells" / f"{hashlib.sha256(content.encode()).hexdigest()[:20]}.json"
    record = result.model_dump(mode="json")
    with suppress(FileNotFoundError, InputError):
        record["cell"]["times"]["seconds"] = max(result.cell.times.seconds, _read_file(path).cell.times.seconds)
    write_atomically(path, json.dumps(record, indent=1))


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def report(*folders: str | Path) -> Report:
    """The newest result of each recipe and device type, in the order in which they were made."""
    results: list[Result] = []
    for folder in map(Path, folders):
        paths = sorted((folder / "cells").glob("[!.]*.json"))
        if not paths:
            raise InputError(f"There are no results in {folder}. Make some with: bkdbench matrix --out {folder}")
        results += map(_read_file, paths)
    results.sort(key=lambda result: result.cell.times.finished)
    newest = {(result.cell.recipe.model_dump_json(), result.cell.device.type): result for result in results}
    return Report(list(newest.values()))


def _read_file(path: Path) -> Result:
    try:
        record = json.loads(path.read_bytes())
        if record["schema_version"] > SCHEMA_VERSION:
            raise InputError(f"{path} has format {record['schema_version']}. Upgrade bkdbench to read it.")
        return Result.model_validate(record)
    except (ValueError, ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a bkdbench result. Move it away.") from error
