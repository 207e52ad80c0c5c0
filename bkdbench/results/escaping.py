"""Users' text as plain text in each format."""

import re

# Control characters, the marks that reorder a line, halves of surrogate pairs, and what XML forbids.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PLAIN_WORD = re.compile(
    r"(?!.*www\.)\(?[+-]?[^\W_](?:[^\W_]|[-./=,]|(?<=[^\W_])_(?=[^\W_]))*%?[),.;:]*|[/±%→]|±[\d.]+\.?|%[,;]", re.I
)
_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {letter: f"{{{letter}}}" for letter in "[]*`"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "Δ": r"$\Delta$"}


def visible(text: str) -> str:
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_spreadsheet(text: str) -> str:
    """An apostrophe keeps a cell from being a formula, also where a sheet cuts the text at a semicolon."""
    return text if re.fullmatch(r"[+-]?[\d.]+", text) else re.sub(r'(^|;)(?=[\s"]*[=+@-])', r"\1'", visible(text))


def for_markdown(text: str) -> str:
    """Any unusual word goes in a code span, since a backslash stops no emoji code, mention or bare link."""

    def word(match: re.Match[str]) -> str:
        if _PLAIN_WORD.fullmatch(match[0]):
            return match[0]
        fence = "`" * (1 + max(map(len, re.findall("`+", match[0])), default=0))
        return f"{fence} {match[0]} {fence}" if "`" in match[0] else f"`{match[0]}`"

    return re.sub(r"\S+", word, visible(text).strip())


def for_latex(text: str) -> str:
    """pdfLaTeX stops at most letters beyond the Latin ones, so those are written as their code points."""

    def known(letter: str) -> bool:
        return (
            letter.isascii()
            or (letter.isalpha() and letter <= "\u017e")
            or letter in "\u2013\u2014\u2018\u2019\u201c\u201d\u2026"
        )

    return "".join(_LATEX.get(each) or (each if known(each) else f"(U+{ord(each):04X})") for each in visible(text))
