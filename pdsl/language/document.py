"""Reads YAML as lists, dicts and located text. No scalar is interpreted, so `1e-3` and `on` stay as typed.

Located text is a `Text`: a string that knows its file and line, for error messages.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pdsl.language import limits
from pdsl.language.errors import Origin, ProblemError
from pdsl.language.text import DASHES, PLAIN_SPACES, Text, origin_of, read_text

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DEPTH = 10  # of lists and mappings; no key needs half as many
_CHARACTERS_PER_ITEM = 20  # a long text counts as several values, since an alias repeats all of it
_SPACES = {code: plain for code, plain in PLAIN_SPACES.items() if chr(code) not in "\u200c\u200d"}  # names need joiners


def read_document(path: Path) -> dict[str, Any]:
    """An equation file's keys and values. Pasted spaces, tabs and bullets are made plain first."""
    text = read_text(path, limits.FILE_BYTES).translate(_SPACES)
    text = "".join(map(_untabbed, re.split(r"(?m)^(?=\w)", text)))
    text = re.sub(f"(?m)^( *)[{DASHES}•] ", r"\1- ", text)
    reader = _YamlReader(text, str(path))
    try:
        document = reader.document()
    except yaml.MarkedYAMLError as error:
        raise reader.malformed(error) from None
    except yaml.YAMLError:
        message = "this is not plain UTF-8 text: it holds control characters."
        raise ProblemError(message, Origin("", str(path))) from None
    if not isinstance(document, dict):
        message = "an equation file holds 'key: value' lines, such as 'domain: {x: [0, 1]}'."
        raise ProblemError(message, Origin("", str(path)))
    return document


def _untabbed(entry: str) -> str:
    """One key's lines with spaces for tabs, unless some are indented with spaces: then a tab's width is a guess."""
    return (
        entry if re.search(r"(?m)^ +[^#\s]", entry) else re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), entry)
    )


class _YamlReader:
    """Builds the document from the parser's events, and counts its values, so that aliases cannot blow it up."""

    def __init__(self, text: str, file: str) -> None:
        """Starts to parse the text. `file` is its name in error messages."""
        self._lines = text.split("\n")
        self._file = file
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._items = 0

    def document(self) -> Any:
        """The file's one document, or None if it is empty."""
        documents = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) is not None:
                documents.append(value)
                if len(documents) > 1:
                    raise ProblemError("a file holds one problem, but a second starts here.", self._at(event))
        return documents[0] if documents else None

    def malformed(self, error: yaml.MarkedYAMLError) -> ProblemError:
        """YAML's complaint, with the line and the likely remedy."""
        unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
        mark = (error.context_mark if unclosed else None) or error.problem_mark
        origin = self._line(mark.line if mark else 0)
        if "\t" in self._lines[(origin.line or 1) - 1]:
            hint = "Indent with spaces, not tabs."
        elif origin.text.startswith("```"):
            hint = "Remove the ``` lines."
        elif re.match(r"(- |\w+: )\[.*\] *[^] #]", origin.text):
            hint = "Put a line or a value that starts with '[' in quotes, unless it is only a list."
        elif "flow" in (error.context or ""):
            hint = "Close every bracket, separate items with commas, and quote an item that holds brackets."
        else:
            hint = "Check the indentation, and put a space after each ':' and after the '-' that starts an item."
        return ProblemError(f"this is not valid YAML ({error.problem}). {hint}", origin)

    def _line(self, index: int) -> Origin:
        """The line of this index, counted from zero, as the place that an error cites."""
        index = min(index, len(self._lines) - 1)
        return Origin(self._lines[index].strip(), self._file, index + 1)

    def _at(self, event: Any) -> Origin:
        return self._line(event.start_mark.line)

    def _count(self, items: int, event: Any) -> None:
        """Adds to the count of values read, and raises ProblemError once it passes the limit."""
        self._items += items
        if self._items > limits.ITEMS:
            message = f"with its aliases expanded, the file passes the limit of {limits.ITEMS} values."
            raise ProblemError(message, self._at(event))

    def _value(self, event: Any, depth: int) -> Any:
        """The text, list or mapping that starts with this event."""
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ProblemError(f"'*{event.anchor}' refers to no earlier '&{event.anchor}'.", self._at(event))
            value, items = self._anchors[event.anchor]
            self._count(items, event)
            return value
        if depth > _DEPTH:
            raise ProblemError(f"lists and mappings are nested past the limit of {_DEPTH}.", self._at(event))
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|seq|map)", event.tag):
            raise ProblemError("YAML tags ('!') have no meaning in an equation file.", self._at(event))
        before = self._items
        if isinstance(event, yaml.ScalarEvent):
            self._count(1 + len(event.value) // _CHARACTERS_PER_ITEM, event)
            empty = not event.style and event.value in ("", "~", "null")
            value = None if empty else Text(event.value, self._file, self._at(event).line)
        else:
            self._count(1, event)
            value = self._collection(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._items - before
        return value

    def _collection(self, start: Any, depth: int) -> Any:
        """Reads on to the end of a list or a mapping."""
        items = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            items.append(self._value(event, depth + 1))
        if start.flow_style:
            items = _rejoined(items, isinstance(start, yaml.MappingStartEvent))
        if isinstance(start, yaml.SequenceStartEvent):
            return items
        mapping: dict[Text, Any] = {}
        for key, value in zip(items[::2], items[1::2]):
            if not isinstance(key, Text):
                raise ProblemError("a name must stand before each ':'.", self._at(start))
            if key in mapping:
                first = next(earlier for earlier in mapping if earlier == key)
                raise ProblemError(f"'{key}' is given twice; it is also on line {first.line}.", origin_of(key))
            mapping[key] = value
        return mapping


def _rejoined(items: list[Any], is_mapping: bool) -> list[Any]:
    """The items of `[f(a, b)]` or `{k: f(a, b)}`, which YAML cuts at every comma, with each call whole again.

    In a mapping, a piece after a comma comes as a key without a value.
    """
    whole: list[Any] = []
    stride = 2 if is_mapping else 1
    for start in range(0, len(items), stride):
        piece, *value = items[start : start + stride]
        last = whole[-1] if whole else None
        if isinstance(last, Text) and last.count("(") > last.count(")") and isinstance(piece, Text) and not any(value):
            whole[-1] = Text(f"{last}, {piece}", last.file, last.line)
        else:
            whole += [piece, *value]
    return whole
