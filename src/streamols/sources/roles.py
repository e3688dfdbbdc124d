"""Which of a source's columns a model reads, and as what."""

from collections.abc import Iterable
from typing import cast

from ..errors import StreamolsError
from ..formulas.formula import Formula
from ..inputs.values import Name
from ..spec import Spec
from .source import Role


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
    names = [target] if left is None else left.target_columns
    roles: list[tuple[Name, Role]] = [
        (name, "label" if left and name in left.target_texts else "number") for name in names
    ]
    return {
        str(name): role for name, role in (*roles, (weights, "weight"), (time, "time")) if name is not None
    }


def target_formula(target: str, terms: str | None) -> str | None:
    """The whole formula, if a model's target is an expression, such as log(y), and not a column."""
    try:
        return (
            f"{target} ~ {terms}"
            if terms is not None and Formula(f"{target} ~ {terms}").target == target
            else None
        )
    except StreamolsError:
        return None
