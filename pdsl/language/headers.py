"""The titles of columns: which name each stands for, and the unit that it carries.

A name is one that the problem declares, and a title is the text that heads a column of data.
"""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence

from pdsl.language.errors import ProblemError
from pdsl.language.sheet import PLAIN_SIGNS

_UNIT = re.compile(r"\s*(?:[(（](.*)[)）]|\[(.*)\]|\s(?:in|/)\s(.*))\s*$")
# As in 'time/min' and 't (s) mean'. These stay part of the title, since 'c/c0' is not a column of c.
_LOOSE_UNIT = re.compile(r"[(\[](.+)[)\]]|[/,]\s*(\S+)$")
_DEGREES = re.compile(r"(?:[°º] ?|(?<![A-Za-z])[Dd]eg ?)[CF](?![A-Za-z])(?!\s*[/*])")
_USUAL_TITLES = {"t": ("time", "date", "elapsed"), "T": ("temp",)}


def bare(title: str) -> str:
    """A title without its unit and its spaces."""
    return "".join(_UNIT.sub("", title).split())


def unit_in(title: str) -> str:
    """What stands in a title where a unit would, or nothing."""
    degrees = _DEGREES.search(title)
    if (match := _UNIT.search(title)) and not (degrees and degrees.start() < match.start()):
        return next(filter(None, match.groups()), "").strip()
    if degrees:
        return degrees[0]
    return loose[1] or loose[2] if (loose := _LOOSE_UNIT.search(title)) else ""


def unbracketed(cell: str) -> str:
    """A cell of a row of units, without any brackets around it."""
    return re.sub(r"^[(\[](.*)[)\]]$", r"\1", cell)


def find_title(wanted: str, titles: Sequence[str]) -> int | None:
    """The column of that title. An exact one comes first, then one with a unit, then one in another letter case."""
    wanted = "".join(wanted.translate(PLAIN_SIGNS).split())
    spellings: tuple[Callable[[str], str], ...] = (lambda title: "".join(title.split()), bare)
    for fold in (str, str.casefold):
        for spelled in spellings:
            found = [index for index, title in enumerate(titles) if fold(spelled(title)) == fold(wanted)]
            if len(found) > 1:
                raise ProblemError(f"the columns '{titles[found[0]]}' and '{titles[found[1]]}' both read as {wanted}.")
            if found:
                return found[0]
    return None


def match_titles(titles: Sequence[str], names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, int]:
    """The column of each name that has one: that of its `chosen` title, or else one that is named after it."""
    found = {name: index for name, title in chosen.items() if (index := find_title(title, titles)) is not None}
    free = ["" if index in found.values() or bare(title) in chosen else title for index, title in enumerate(titles)]
    found |= _by_own_names(free, [name for name in names if name not in chosen])
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _by_own_names(titles: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Returns the index of the column that is titled after each name, matched as in `find_title`.

    Another letter case is an error where it could change which name is meant.
    """
    plain = [bare(title) for title in titles]
    found: dict[str, int] = {}
    for spellings, fold in (([title.strip() for title in titles], str), (plain, str), (plain, str.casefold)):
        before = dict(found)
        for index, spelling in enumerate(spellings):
            fitting = [name for name in names if fold(name) == fold(spelling)] * (index not in before.values())
            if not fitting or (fold is not str and set(fitting) <= set(before)):
                continue
            if len(fitting) > 1:
                raise ProblemError(f"the column '{titles[index]}' could be {' or '.join(fitting)}. Name it exactly.")
            if (other := found.setdefault(fitting[0], index)) != index:
                raise ProblemError(
                    f"the columns '{titles[other]}' and '{titles[index]}' both read as {fitting[0]}. Rename one; "
                    "repeated readings go in rows of their own."
                )
    twins = [name for name in found if sum(other.casefold() == name.casefold() for other in names) > 1]
    if twins and (recased := [titles[index] for name, index in found.items() if plain[index] != name]):
        raise ProblemError(
            f"'{recased[0]}' is not in the problem's letter case, so '{titles[found[twins[0]]]}' could be "
            f"{twins[0]} or {twins[0].swapcase()}. Write the names as the problem does."
        )
    return found


def likely_title(name: str, titles: Sequence[str]) -> str | None:
    """The title that most likely stands for a name, or for a misspelt title."""
    folded = {bare(title).casefold(): title for title in reversed(titles) if bare(title)}
    if name in _USUAL_TITLES:
        return next((title for word in _USUAL_TITLES[name] for key, title in folded.items() if word in key), None)
    wanted = bare(name).casefold()
    near = [key for key in folded if key.startswith(wanted)] or difflib.get_close_matches(wanted[:100], folded, n=1)
    return folded[min(near, key=len)] if near else None


def advice_on_columns(names: Sequence[str], titles: Sequence[str]) -> str:
    """Sentences, after a space, on how to give one of these names a column among the titles."""
    if not (titles := [title for title in titles if title]):
        return ""
    pairs = [(name, title) for name in names if (title := likely_title(name, titles))]
    name, title = pairs[0] if pairs else (names[0], "TITLE")
    question = f"Is it '{title}'?" if pairs else f"The other columns are {listed_titles(titles)}."
    return f" {question} Name it as in data: {{file: ..., columns: {{{name}: {title}}}}}."


def listed_titles(titles: Sequence[str], most: int = 20) -> str:
    return ", ".join(f"'{title}'" for title in titles[:most] if title) + ", ..." * (len(titles) > most)
