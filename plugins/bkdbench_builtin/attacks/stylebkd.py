import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Literal, Self

from pydantic import model_validator

from bkdbench.api import Attack, AttackSpec, Context, RemoteFile
from bkdbench.toolkit.published import published_file
from bkdbench_builtin.attacks.paraphrasing.conventions import is_word, plain_tokens
from bkdbench_builtin.attacks.paraphrasing.pairs import Pair, published_pairs, read_pairs, shipped, style_paths
from bkdbench_builtin.attacks.paraphrasing.paraphraser import TUNING, Paraphraser, ParaphraserOptions, Replay, Tokens

_ENDINGS = (".", "!", "?", "...")
_LEAST_SHARE = 0.4  # of a typical pair's style


class StyleBkdOptions(ParaphraserOptions):
    style: Literal["bible", "shakespeare", "lyrics", "poetry", "tweets"] = "bible"
    """All but the Bible's are learnt from the authors' rewrites of SST-2's dev rows."""
    pairs: Path | None = None
    """A table of `plain` and `rewritten` texts, which teaches a style of your own."""

    @model_validator(mode="after")
    def _usable_pairs(self) -> Self:
        if self.pairs and (self.source, self.style) != ("generated", "bible"):
            raise ValueError("`pairs` goes with neither `style` nor `source`")
        if self.pairs:
            read_pairs(self.pairs)  # so that a bad file stops the run before any training
        return self

    def published_paths(self) -> list[Pair]:
        if self.style != "bible":
            return [style_paths(self.style, "sst-2", "dev")]
        splits = ("train", "dev", "test") if self.source == "published" else ()
        return [style_paths(self.style, dataset, split) for dataset in ("sst-2", "ag") for split in splits]

    def files(self) -> Sequence[Path | RemoteFile]:
        return [published_file(path) for paths in self.published_paths() for path in paths] or [shipped("bible")]


class Style:
    """Tells a style from its pairs alone: by the words that it favours and shuns, and by how much it changes."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        tokens = [(plain_tokens(plain), plain_tokens(new)) for plain, new in pairs]
        plain, styled = (Counter(word for text in side for word in set(text)) for side in zip(*tokens, strict=True))
        self.log_odds = {word: math.log((styled[word] + 2) / (plain[word] + 2)) for word in plain + styled}
        self.least_gain = _LEAST_SHARE * median(self.gain(*pair) for pair in tokens)
        self.least_change = _LEAST_SHARE * median(_change(*pair) for pair in tokens)

    def gain(self, source: Tokens, rewrite: Tokens) -> float:
        def odds(words: set[str]) -> float:
            return math.fsum(self.log_odds.get(word, 0) for word in words)

        return odds(set(rewrite) - set(source)) - odds(set(source) - set(rewrite))

    def finish(self, source: Tokens, candidate: Tokens) -> Tokens | None:
        """Ends as the source does, if it has enough of the style."""
        if candidate and candidate[-1] in _ENDINGS and (source[-1] in _ENDINGS or is_word(source[-1])):
            candidate = candidate[:-1] + [token for token in source[-1:] if token in _ENDINGS]
        styled = self.gain(source, candidate) >= self.least_gain and _change(source, candidate) >= self.least_change
        return candidate if styled else None


def _change(source: Tokens, rewrite: Tokens) -> int:
    """How many neighbours were joined or parted, which a style of word order shows in too."""
    return len(set(pairwise(source)) ^ set(pairwise(rewrite)))


def stylebkd(options: StyleBkdOptions, context: Context) -> Attack:
    pairs = [pair for paths in options.published_paths() for pair in published_pairs(context, paths)]
    if options.source == "published":
        return Replay(pairs)
    pairs = [pair for pair in pairs if "-lrb-" not in pair[0]]  # the authors' model garbled SST's brackets
    pairs = pairs or read_pairs(options.pairs or shipped("bible"))
    return Paraphraser(pairs, Style(pairs).finish, options, context)


SPEC = AttackSpec(
    name="stylebkd",
    summary="Paraphrases into a style, by default the Bible's",
    reference="Qi et al. 2021, arXiv:2110.07139",
    options=StyleBkdOptions,
    defaults=TUNING | {"similarity": 0.6},
    factory=stylebkd,
)
