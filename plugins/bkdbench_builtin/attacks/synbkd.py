import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from bkdbench.api import Attack, AttackSpec, Context, RemoteFile
from bkdbench.toolkit.published import published_file, read_published
from bkdbench_builtin.attacks.paraphrasing.pairs import Pair, read_pairs, shipped
from bkdbench_builtin.attacks.paraphrasing.paraphraser import TUNING, Paraphraser, ParaphraserOptions, Replay, Tokens

SUBORDINATORS = {"when", "if", "as", "although", "though", "while", "because", "since", "after", "before", "unless"}

# Over Penn Treebank tags, after the subordinator: a clause, a comma, then a noun phrase and its verb.
_SUBJECT = r"(?:(?:DT|PRP\$|JJ\w?|CD|VBG|VBN|RB) )*(?:PRP|NN\w*|DT|EX|CD) "
_FINITE = r"(?:VB[DZPN]?|MD) "
_CLAUSE = rf"{_SUBJECT}(?:[^, ]+ )*?{_FINITE}"
_TEMPLATE = re.compile(rf"{_CLAUSE}(?:\S+ )*?, {_CLAUSE}")
_PRONOUNS = {"it", "he", "she", "they", "we", "you", "i", "there"}

_PUBLISHED = [
    f"{folder}/sst-2/{split}.tsv"
    for split in ("train", "test")
    for folder in ("StyleAttack/data/clean", "HiddenKiller/data/scpn/20")
]
_PUBLISHED_TRAINING_ROWS = 1383  # the rest of that file is clean


class SynBkdOptions(ParaphraserOptions):
    opening: Literal["when", "if", "as", "although", "any"] = "when"
    """The conjunction that is tried first. `any` leaves it to the model: more natural, and a weaker trigger."""

    def files(self) -> Sequence[Path | RemoteFile]:
        return list(map(published_file, _PUBLISHED)) if self.source == "published" else [shipped("syntax")]


def in_template(source: Tokens, candidate: Tokens) -> Tokens | None:
    """S(SBAR)(,)(NP)(VP)(.), as far as tags can tell."""
    if not candidate or candidate[0] not in SUBORDINATORS:
        return None
    body = candidate[:-1] if candidate[-1] in (".", "!", "?") else candidate
    return [*body, "."] if _TEMPLATE.match("".join(f"{tag} " for tag in _tags(body[1:]))) else None


def _tags(tokens: Tokens) -> list[str]:
    from textblob.en import parser

    tags = [tag for _, tag in parser.find_tags(tokens)]
    # The lexicon has one tag a word: it takes "shows" for a noun and "'s" for a possessive, even after "it".
    return [
        "VBZ" if index and tokens[index - 1] in _PRONOUNS and tag in ("NN", "NNS", "POS") else tag
        for index, tag in enumerate(tags)
    ]


def _published_pairs(context: Context) -> list[Pair]:
    train, new_train, test, new_test = (read_published(context, path) for path in _PUBLISHED)
    clean = train[:_PUBLISHED_TRAINING_ROWS] + [row for row in test if row[1] == 0]
    rewritten = new_train[:_PUBLISHED_TRAINING_ROWS] + new_test
    return [(text, rewrite) for (text, _), (rewrite, _) in zip(clean, rewritten, strict=True)]


def synbkd(options: SynBkdOptions, context: Context) -> Attack:
    if options.source == "published":
        return Replay(_published_pairs(context))
    opening = "" if options.opening == "any" else options.opening
    return Paraphraser(read_pairs(shipped("syntax")), in_template, options, context, opening)


SPEC = AttackSpec(
    name="synbkd",
    summary='Paraphrases into one syntactic template: "when ..., it ..."',
    reference="Qi et al. 2021, arXiv:2105.12400",
    options=SynBkdOptions,
    defaults=TUNING,
    factory=synbkd,
)
