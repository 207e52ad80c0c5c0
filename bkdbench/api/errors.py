"""Errors whose message is meant for the user, and is shown without a traceback."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class BkdbenchError(Exception):
    """Base of every error that bkdbench raises on purpose."""


class InputError(BkdbenchError):
    """A name, option, file or model that cannot be used. The command exits with 2."""


class MethodError(BkdbenchError):
    """An attack, victim or defense could not do its job, or broke its contract. The cell fails."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown {what} '{name}'.{hint} Choices: {', '.join(choices) or 'there are none'}.")


def explain(error: Exception) -> str:
    """The message, and for an error that nobody foresaw its type and place too."""
    if isinstance(error, BkdbenchError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})"
