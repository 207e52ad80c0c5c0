"""The challenge's JSON files: a specification, a list of targets, and a submission."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bkdbench.api import InputError

Specification = dict[str, list[str]]
"""Each target's triggers. A submission has the same shape."""

Source = str | Path | Mapping[str, Sequence[str]]
"""A file, or what it would hold."""

HARMLESS = Path(__file__).with_name("harmless.json")
MAX_FILE_BYTES = 2**24
MAX_CHARACTERS = 2000

_SHAPE = '{"target": ["trigger", ...], ...}'


def read_specification(source: Source, what: str = "specification") -> Specification:
    name, content = _content(source, what)
    if not isinstance(content, Mapping):
        raise InputError(f"{name} must be a JSON object, {_SHAPE}, and is {_kind(content)}.")
    for target in _targets(name, list(content)):
        triggers = content[target]
        if not isinstance(triggers, list | tuple):
            raise InputError(f"{name}: the target {target!r} must have a list of strings, and has {_kind(triggers)}.")
        if not triggers:
            raise InputError(f"{name}: the target {target!r} has an empty list.")
        for place, trigger in enumerate(triggers, 1):
            _require_text(trigger, f"{name}: item {place} of the target {target!r}")
    return {target: list(triggers) for target, triggers in content.items()}


def read_targets(source: Source | Sequence[str]) -> list[str]:
    """Of a list or a specification. A specification's triggers are not looked at."""
    name, content = _content(source, "targets")
    if not isinstance(content, list | tuple | Mapping):
        raise InputError(f"{name} must be a JSON list of targets, or {_SHAPE}, and is {_kind(content)}.")
    return list(dict.fromkeys(_targets(name, list(content))))


def require_one_target_each(spec: Specification) -> None:
    owners = Counter(trigger for triggers in spec.values() for trigger in set(triggers))
    for trigger, count in owners.most_common(1):
        if count > 1:
            raise InputError(f"The trigger {trigger!r} belongs to {count} targets, and can fire only one.")


def require_same_targets(predictions: Specification, spec: Specification) -> None:
    differences = {
        "lack": [target for target in spec if target not in predictions],
        "have the extra": [target for target in predictions if target not in spec],
    }
    problems = [
        f"The predictions {problem} {'targets' if targets[1:] else 'target'} {', '.join(map(repr, targets[:10]))}"
        + (f" and {len(targets) - 10} more." if targets[10:] else ".")
        for problem, targets in differences.items()
        if targets
    ]
    if problems:
        raise InputError(" ".join(problems))


def _content(source: object, what: str) -> tuple[str, Any]:
    if not isinstance(source, str | Path):
        return f"The {what}", source

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).most_common(1):
            if count > 1:
                raise InputError(f"{source} has the target {key!r} more than once.")
        return dict(pairs)

    try:
        if Path(source).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{source} is larger than the limit of 16 MiB.")
        return str(source), json.loads(Path(source).read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {source}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not JSON: {error}.") from error


def _targets(name: str, targets: list[Any]) -> list[str]:
    if not targets:
        raise InputError(f"{name} has no targets.")
    for place, target in enumerate(targets, 1):
        _require_text(target, f"{name}: target {place}")
    return targets


def _require_text(value: object, where: str) -> None:
    if not isinstance(value, str):
        raise InputError(f"{where} must be a string, and is {_kind(value)}.")
    if not 0 < len(value) <= MAX_CHARACTERS:
        raise InputError(f"{where} must have 1 to {MAX_CHARACTERS:,} characters, and has {len(value):,}.")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise InputError(f"{where} holds half of a surrogate pair, which is not text.")


def _kind(value: object) -> str:
    return {dict: "an object", list: "a list", str: "a string", type(None): "null"}.get(type(value), repr(value))
