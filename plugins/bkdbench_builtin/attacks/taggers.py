"""Part-of-speech taggers for OrderBkd. Each gives a text's tokens with their Penn Treebank tags."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, NamedTuple

TaggerName = Literal["textblob", "spacy", "stanza"]

REQUIREMENTS: dict[TaggerName, dict[str, str]] = {
    "textblob": {},
    "spacy": {"spacy": "pip install 'bkdbench[spacy]'", "en_core_web_sm": "python -m spacy download en_core_web_sm"},
    "stanza": {"stanza": "pip install 'bkdbench[stanza]'"},
}


class Token(NamedTuple):
    start: int
    end: int
    tag: str


Tagger = Callable[[Sequence[str]], list[list[Token]]]


@cache
def load_tagger(name: TaggerName) -> Tagger:
    return {"textblob": _textblob, "spacy": _spacy, "stanza": _stanza}[name]()


def _textblob() -> Tagger:
    from textblob.en import parser

    def tag(text: str) -> list[Token]:
        # TextBlob's own tokeniser gives no offsets.
        words = list(re.finditer(r"\w+(?:['\u2019-]\w+)*|\S", text))
        tagged = parser.find_tags([word[0] for word in words])
        return [Token(*word.span(), tag) for word, (_, tag) in zip(words, tagged, strict=True)]

    return lambda texts: [tag(text) for text in texts]


def _spacy() -> Tagger:
    import spacy

    pipeline = spacy.load("en_core_web_sm", enable=["tok2vec", "tagger"])
    return lambda texts: [
        [Token(token.idx, token.idx + len(token), token.tag_) for token in document]
        for document in pipeline.pipe(texts)
    ]


def _stanza() -> Tagger:
    import stanza

    pipeline = stanza.Pipeline("en", processors="tokenize,pos", download_method="reuse_resources", verbose=False)
    return lambda texts: [
        [Token(token.start_char, token.end_char, token.words[0].xpos) for token in document.iter_tokens()]
        for document in pipeline.bulk_process(list(texts))
    ]
