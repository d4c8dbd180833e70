"""Text that remembers where it was written, and the tidying of pasted text."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

from pdsl.language.errors import Origin, ProblemError
from pdsl.language.inputs import note_read

DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
_SPACES = "\u00a0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
PLAIN_SPACES = str.maketrans(dict.fromkeys(_SPACES, " ") | dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff", ""))
_FENCED = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)
_SIGNS = str.maketrans(
    dict.fromkeys(DASHES, "-")
    | dict.fromkeys("×·⋅∗", "*")
    | dict.fromkeys("’′", "'")
    | {"″": "''", "÷": "/", "≤": "<=", "≥": ">=", "∞": "inf"}
)


class Text(str):
    """A string with the file and line that it came from."""

    file: str | None
    line: int | None

    def __new__(cls, text: str, file: str | None = None, line: int | None = None) -> Text:
        """Makes the string. `file` and `line` are None for text that came from Python."""
        self = super().__new__(cls, text)
        self.file = file
        self.line = line
        return self


def origin_of(text: object) -> Origin:
    """The place that an error about this text cites. Only a `Text` has a file and a line."""
    if isinstance(text, Text):
        return Origin(str(text), text.file, text.line)
    return Origin(text if isinstance(text, str) else "")


def tidy(text: str) -> Text:
    """Mathematics on one line, with typographic signs, spaces and raised digits in their plain forms."""
    if isinstance(text, Text) and text.isascii() and " ".join(text.split()) == text:  # it has been through here
        return text
    origin = origin_of(text)
    if not text.isascii():
        text = re.sub("[⁻⁺]?[⁰¹²³⁴-⁹]+", r"^\g<0>", text.translate(PLAIN_SPACES))
        text = re.sub("[¼-¾⅐-⅞]", r"(\g<0>)", text)
        text = unicodedata.normalize("NFKC", text).replace("⁄", "/").translate(_SIGNS)
    return Text(" ".join(text.split()), origin.file, origin.line)


def read_text(path: Path, limit: int) -> str:
    """The content of a UTF-8 file of at most `limit` bytes, without the Markdown fence that was pasted with it."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(limit + 1)
    except UnicodeDecodeError:
        raise ProblemError(f"'{path}' is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ProblemError(f"cannot read '{path}': {getattr(error, 'strerror', None) or error}.") from None
    note_read(path)
    if len(text) > limit:
        raise ProblemError(f"'{path}' is larger than the limit of {limit // 1_000_000} MB.")
    return fenced[1] + fenced[2] if (fenced := _FENCED.fullmatch(text)) else text
