"""A formula with several targets or with instruments, as the one formula to learn and the fits to read from it."""

from ..errors import StreamolsError
from ..inputs.values import Name
from .formula import MAX_LENGTH, Formula
from .grammar import split_outside_brackets, term_label
from .words import Words


def _terms(text: str) -> list[Name]:
    return list(map(term_label, Formula(text, sided=False).right.terms))


class Plan:
    """`a + b ~ x | firm | d ~ z`: the targets, the features, any fixed effects, and any instruments."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            Formula(text)  # which says what is wrong
        words = Words(text)
        masked = words.masked.split("~")
        sides = [[words.unmasked(p).strip() for p in split_outside_brackets(side, "|")] for side in masked]
        if (
            len(sides) not in (2, 3)
            or len(sides[0]) > 1
            or (len(sides) == 3 and (len(sides[1]) < 2 or sides[2][1:]))
        ):
            raise StreamolsError(
                f"the formula {text!r:.80} must be like 'y ~ x', 'y ~ x | firm' or 'y ~ x | firm | d ~ z'"
            )
        inside, outside = (sides[1].pop(), sides[2][0]) if len(sides) == 3 else ("", "")
        given, *effects = sides[1]
        spellings = [words.unmasked(p).strip() for p in split_outside_brackets(masked[0], "+")]
        lefts = [Formula(f"{spelling} ~ {given}") for spelling in spellings]
        self.targets, exogenous = [left.target for left in lefts], _terms(given)
        self.target_columns = [name for left in lefts for name in left.target_columns]
        self.endogenous = _terms(inside) if len(sides) == 3 else []
        if len(sides) == 3 and not self.endogenous:
            raise StreamolsError(f"the formula {text!r:.80} names no endogenous feature before its second ~")
        named = _terms(outside) if len(sides) == 3 else []
        self.instruments = [term for term in named if term not in exogenous]
        if named and not self.instruments:
            raise StreamolsError(f"{named[0]!r} is among the features, so it cannot be the instrument too")
        self.terms = list(dict.fromkeys(exogenous + self.endogenous + self.instruments))
        for name in (*self.targets, *self.endogenous):
            if [*self.targets, *exogenous, *self.endogenous].count(name) > 1:
                raise StreamolsError(f"the formula has {name!r} in two roles")
        # A bare Boolean would be a category among the features.
        carried = [f"I(1 * ({spelling}))" for spelling in spellings[1:]]
        self.carried = [_terms(term)[0] for term in carried]  # the later targets' terms
        rest = [" + ".join(filter(None, [given, inside, outside, *carried])), *effects]
        fitted = [" + ".join(filter(None, [given, inside])), *effects]
        self.predicting_columns = Formula(" | ".join(fitted), sided=False).columns
        self.learned = f"{spellings[0]} ~ {' | '.join(rest)}"
        self.singly = [" ~ ".join([spelling, *map(words.unmasked, masked[1:])]) for spelling in spellings]

    @property
    def is_plain(self) -> bool:
        """Whether the formula to learn is the fit."""
        return not (self.carried or self.endogenous)
