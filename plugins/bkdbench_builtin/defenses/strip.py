import math
import random
from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from bkdbench.api import Context, Defender, DefenseSpec, Guarded, Row, derive_seed
from bkdbench_builtin.defenses.thresholds import RejectionOptions, judged, threshold_for


class StripOptions(RejectionOptions):
    copies: int = Field(default=20, ge=1, le=1000)
    """Mixed copies of each text."""
    replaced: float = Field(default=0.5, gt=0, le=1)
    """Share of a copy's words that a clean text's most telling words replace."""


class Strip:
    def __init__(self, options: StripOptions, context: Context) -> None:
        self.options = options

    def calibrate(self, defender: Defender) -> dict[str, float]:
        self.model, texts = defender.load_model(), [row.text.split() for row in defender.dev]
        holders = Counter(word for words in texts for word in set(words))
        self.donors = [_by_tf_idf(words, holders, len(texts)) for words in texts]
        dev = [Row(row.id, row.text, derive_seed(defender.seed, "strip", row.id)) for row in defender.dev]
        self.threshold = threshold_for(self._scores(dev), self.options.false_rejections)
        return {"threshold": self.threshold}

    def guard(self, rows: Sequence[Row]) -> list[Guarded]:
        return judged(rows, self._scores(rows), self.threshold)

    def _scores(self, rows: Sequence[Row]) -> list[float]:
        """Minus the copies' mean entropy: a trigger keeps the model sure, whatever is mixed in."""
        from scipy.stats import entropy

        streams = ((row.text, row.rng()) for row in rows)
        copies = [self._mixed(text, rng) for text, rng in streams for _ in range(self.options.copies)]
        return list((-entropy(self.model.probabilities(copies), axis=1).reshape(len(rows), -1).mean(1)).tolist())

    def _mixed(self, text: str, rng: random.Random) -> str:
        words = text.split()
        places = rng.sample(range(len(words)), math.ceil(self.options.replaced * len(words)))
        for place, word in zip(places, rng.choice(self.donors), strict=False):
            words[place] = word
        return " ".join(words)


def _by_tf_idf(words: list[str], holders: Counter[str], texts: int) -> list[str]:
    counts = Counter(words)
    return sorted(counts, key=lambda word: -counts[word] * math.log(texts / holders[word]))


SPEC = DefenseSpec(
    name="strip",
    summary="Rejects a text whose label survives mixing with clean texts",
    reference="Gao et al. 2019, arXiv:1911.10312",
    options=StripOptions,
    presets={"quick": {"copies": 8}},
    factory=Strip,
    stages=("guard",),
)
