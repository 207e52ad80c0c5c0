from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from bkdbench.api import Context, Defender, DefenseSpec, Device, Example, ModelName, Options, Verdict
from bkdbench.toolkit.words import windows

_TEXTS_AT_ONCE = 1024
_REMEMBERED = 100_000


class SieveOptions(Options):
    encoder: ModelName = "sentence-transformers/all-mpnet-base-v2"
    """The frozen sentence encoder through which a text's content is read."""


@dataclass
class Sieve:
    options: SieveOptions
    context: Context

    def filter(self, rows: Sequence[Example], defender: Defender) -> list[Verdict]:
        import numpy as np

        from bkdbench_builtin.defenses.sifting import Rows, sift

        vectors = self._vectors([row.text for row in (*rows, *defender.dev)])
        train, dev = (
            Rows([row.text for row in own], np.array([row.label for row in own], int), part)
            for own, part in zip((rows, defender.dev), np.split(vectors, [len(rows)]), strict=True)
        )
        return [Verdict(flagged, score) for flagged, score in zip(*sift(train, dev), strict=True)]

    def _vectors(self, texts: list[str]) -> Any:
        import numpy as np

        from bkdbench.toolkit.similarity import load_encoder, unit_vectors

        folder, device = self.context.model_folder(self.options.encoder), self.context.device
        known = _earlier_vectors(folder, device)
        if len(known) > _REMEMBERED:
            known.clear()
        new = sorted(set(texts) - known.keys(), key=lambda text: (len(text), text))
        with self.context.progress("reading the texts", len(new)) as advance:
            for part in (new[window] for window in windows(len(new), _TEXTS_AT_ONCE) if new):
                known |= zip(part, unit_vectors(load_encoder(folder, device), part), strict=True)
                advance(len(part))
        return np.stack([known[text] for text in texts])


@lru_cache(maxsize=1)
def _earlier_vectors(folder: Path, device: Device) -> dict[str, Any]:
    """The cells of a matrix share most of their rows, and encoding them is most of the work."""
    return {}


SPEC = DefenseSpec(
    name="sieve",
    summary="Drops the rows whose label comes from something other than what they say",
    options=SieveOptions,
    factory=Sieve,
    stages=("filter",),
)
