"""A formula with several targets or with instruments, as the one formula to learn and the fits to read from it."""

import re
from collections.abc import Sequence

from ..errors import StreamolsError
from ..inputs.values import Name
from .factors import Words
from .formula import MAX_LENGTH, Formula, ParsedOnce
from .grammar import Term, split_outside_brackets, term_label, term_spelling


def _terms(text: str) -> tuple[Term, ...]:
    return Formula(text, sided=False).right.terms


def _columns(term: Term) -> set[Name]:
    return {name for factor in term for name in factor.columns}


def refuse_endogenous_controls(
    controls: Sequence[Term], endogenous: Sequence[Term], instruments: Sequence[Term]
) -> None:
    """Refuse a control or an instrument that is made from all the columns of an endogenous term, as d:x is from d."""
    for term in (*controls, *instruments):
        for source in (source for source in endogenous if _columns(source) <= _columns(term)):
            spelling, column = term_spelling(term), str(source[0].columns[0])
            problem = (
                f"{spelling} is made from the endogenous {term_spelling(source)}, so it is not exogenous"
            )
            if term in instruments or not instruments:
                raise StreamolsError(f"{problem}, and cannot be an instrument")
            first = str(instruments[0][0].columns[0])
            analogue = re.sub(rf"(?<![\w.]){re.escape(column)}(?![\w.(])", lambda _: first, spelling)  # noqa: B023
            left, right = (" + ".join(map(term_spelling, terms)) for terms in (endogenous, instruments))
            raise StreamolsError(
                f"{problem}; instrument it too, as in {left} + {spelling} ~ {right} + {analogue}"
            )


class Plan(metaclass=ParsedOnce):
    """`a + b ~ x | firm | d ~ z`: the targets, the controls, any fixed effects, and any instruments.

    Attributes
    ----------
    learned
        The formula to learn: the first target on every term, the later targets among them.
    targets, carried
        The targets' names, and the labels of the terms that carry all but the first.
    terms, endogenous, instruments
        The labels of all the terms but those carried, and of two kinds among them.
    singly
        The formula for each target alone.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            Formula(text)  # which says so
        words = Words(text)
        masked = words.masked.split("~")
        sides = [[words.unmasked(p).strip() for p in split_outside_brackets(side, "|")] for side in masked]
        has_instruments = len(sides) == 3 and len(sides[1]) > 1 and len(sides[2]) == 1
        if len(sides[0]) > 1 or not (len(sides) == 2 or has_instruments):
            raise StreamolsError(
                f"the formula {text!r:.80} must be like 'y ~ x', 'y ~ x | firm' or 'y ~ x | firm | d ~ z'"
            )
        stages = [sides[1].pop(), sides[2][0]] if has_instruments else []
        controls, *effects = sides[1]
        spellings = [words.unmasked(p).strip() for p in split_outside_brackets(masked[0], "+")]
        lefts = [Formula(f"{spelling} ~ {' | '.join(sides[1])}") for spelling in spellings]
        self.targets, exogenous = [left.target for left in lefts], list(map(term_label, lefts[0].right.terms))
        self.target_columns = [name for left in lefts for name in left.target_columns]
        endogenous, named = map(_terms, stages) if stages else ((), ())
        instruments = [term for term in named if term_label(term) not in exogenous]
        self.endogenous: list[Name] = list(map(term_label, endogenous))
        self.instruments: list[Name] = list(map(term_label, instruments))
        self.terms: list[Name] = list(dict.fromkeys([*exogenous, *self.endogenous, *self.instruments]))
        if stages and not endogenous:
            raise StreamolsError(f"the formula {text!r:.80} names no endogenous feature before its second ~")
        if named and not instruments:
            raise StreamolsError(
                f"{term_label(named[0])!r} is among the features, so it cannot be the instrument too"
            )
        for name in (*self.targets, *self.endogenous):
            if [*self.targets, *exogenous, *self.endogenous].count(name) > 1:
                raise StreamolsError(f"the formula has {name!r} in two roles")
        refuse_endogenous_controls(lefts[0].right.terms, endogenous, instruments)
        # A bare Boolean would be a category among the features.
        carried = [f"I(1 * ({spelling}))" for spelling in spellings[1:]]
        self.carried: list[Name] = [term_label(_terms(term)[0]) for term in carried]
        predicting = " | ".join([" + ".join([controls, *stages[:1]]), *effects])
        self.predicting_columns = Formula(predicting, sided=False).columns
        self.learned = f"{spellings[0]} ~ " + " | ".join(
            [" + ".join([controls, *stages, *carried]), *effects]
        )
        if Formula(self.learned).right.intercept != lefts[0].right.intercept:
            raise StreamolsError("both stages share the intercept, so 0 or 1 belongs before the first |")
        self.singly = [" ~ ".join([spelling, *map(words.unmasked, masked[1:])]) for spelling in spellings]

    @property
    def is_plain(self) -> bool:
        """Whether the formula to learn is the fit."""
        return not (self.carried or self.endogenous)
