"""Columns by name: finding those that the user means, and which of them a model reads, as what."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import cast

from ..data.formulas.formula import Formula
from ..data.values import Name, some
from ..errors import StreamolsError
from ..store.spec import Spec
from .source import Role

_INDEX = re.compile(r"|id|row_?id|row_?names|row\.names|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


class QuotedName(str):
    """A name that a condition has in double quotes, where its author may have meant text."""


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def folded(name: str) -> str:
    return tidy(name).casefold()


def is_index(name: object) -> bool:
    return isinstance(name, str) and _INDEX.fullmatch(name) is not None


def listed(names: Iterable[object], most: int = 12) -> str:
    return some(map(repr, names), most)


def require(wanted: Iterable[object], present: Iterable[object], origin: str) -> None:
    """Refuse a wanted column that is there twice or not at all, offering the nearest name."""
    counts = Counter(iter(present))
    for name in wanted:
        if counts[name] > 1:
            raise StreamolsError(f"{origin} has more than one column called {name!r}")
        if not counts[name]:
            by_fold = {folded(str(column)): column for column in counts}
            nearest = difflib.get_close_matches(folded(str(name)), by_fold, n=1)
            advice = f"did you mean {by_fold[nearest[0]]!r}?" if nearest else f"it has {listed(counts)}"
            if isinstance(name, QuotedName):
                advice = f"in a condition, text goes in single quotes; {advice}"
            raise StreamolsError(f"{origin} has no column {name!r}; {advice}")


def respelt(header: Sequence[str], wanted: Collection[str]) -> list[str]:
    """The header, with the user's spelling for each name that differs only in case or surrounding space."""
    exact = set(wanted)
    names = [name if name in exact else tidy(name) for name in header]
    for name in exact.difference(names):
        alike = [i for i, other in enumerate(names) if folded(other) == folded(name) and other not in exact]
        if len(alike) == 1:
            names[alike[0]] = name
    return names


def input_roles(spec: Spec, learned: Iterable[Name]) -> dict[str, Role]:
    """Those that its terms or features are made from. `learned` are the features, if it has declared none."""
    if spec.terms is not None:
        terms = Formula(spec.terms, sided=False)
        roles = {name: "number" if name in terms.numbers else "label" for name in terms.columns}
    else:
        roles = dict.fromkeys(learned if spec.features is None else spec.features, "number")
    return cast("dict[str, Role]", roles)


def target_roles(target: str, formula: str | None, weights: str | None, time: Name) -> dict[str, Role]:
    """Those of the target, or of the left side of `formula` if there is one, and of the weights and times."""
    left = None if formula is None else Formula(formula)
    names, texts = (left.target_columns, left.target_texts) if left else ([target], ())
    roles: dict[str, Role] = {str(name): "label" if name in texts else "number" for name in names}
    beside: dict[Name, Role] = {weights: "weight", time: "time"}
    return roles | {str(name): role for name, role in beside.items() if name is not None}


def target_formula(target: str, terms: str | None) -> str | None:
    """The whole formula, if a model's target is an expression, such as log(y), and not a column."""
    with suppress(StreamolsError):
        if terms is not None and Formula(formula := f"{target} ~ {terms}").target == target:
            return formula
    return None
