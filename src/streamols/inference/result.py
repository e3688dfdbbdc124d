"""An immutable snapshot of a fit."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..inputs.outputs import as_texts, term_frame
from ..inputs.values import Name
from ..schema import Schema
from ..solve import Solution
from .assumptions import Assumptions, check_assumptions
from .diagnostics import Diagnostics
from .distributions import FTest
from .goodness import Goodness
from .prediction import Predictions
from .refits import Refits
from .robust import with_cov_type
from .summary import Summary, notes_on, shown, summarise
from .uncertainty import classical

if TYPE_CHECKING:
    from .two_stage import TwoStageResult

_FIGURES = (
    *("nobs", "n_dropped", "rank", "absorbed", "df_model", "df_resid", "df_inference", "l2", "ssr", "ess"),
    *("sigma2", "sigma2_ml", "rsquared", "rsquared_adj", "fvalue", "f_pvalue", "llf", "aic", "bic"),
)


def json_number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return (value if isinstance(value, int) else float(value)) if math.isfinite(value) else None


def json_fields(test: FTest) -> dict[str, float | None]:
    return {name: json_number(value) for name, value in test._asdict().items()}


class Result(Goodness, Predictions, Refits, Diagnostics):
    """A fit as it stood when it was asked for. Names and definitions are statsmodels'.

    What the data leave undefined is NaN. A method that does not apply to the fit raises `StreamolsError`.

    Examples
    --------
    >>> from streamols import OLS
    >>> model = OLS()
    >>> model.learn_many({"x": [0, 1, 2, 3, 4]}, [1, 3, 2, 5, 4])
    >>> result = model.result()
    >>> result.params
    {'Intercept': 1.4, 'x': 0.8}
    >>> round(result.pvalues["x"], 4), result.rsquared
    (0.1041, 0.64)
    """

    def __repr__(self) -> str:
        return f"<Result of {shown(self.target)}: {len(self.names)} coefficients, nobs={self.nobs:.12g}>"

    @property
    def notes(self) -> list[str]:
        """The remarks under the summary's table."""
        return [*self._uncertainty.notes, *self._schema.design.notes(self._solution.known), *notes_on(self)]

    def summary(self, alpha: float = 0.05) -> Summary:
        """The table of coefficients, with 1 − alpha intervals: text, which a notebook shows as HTML."""
        method = "Ridge fit" if self.l2 else "Least squares fit" if self._least_squares else "Two-stage fit"
        return summarise(self, method, self._overall, self._solution.method.intercept, alpha)

    def assumptions(self, alpha: float = 0.05) -> Assumptions:
        """Check linearity, collinearity, constant variance and normality, and say what to do about each."""
        return check_assumptions(self, alpha)

    def two_stage(self, endogenous: Iterable[Name], instruments: Iterable[Name]) -> TwoStageResult:
        """Two-stage least squares. The instruments are features of this fit, which the new one lacks."""
        from .two_stage import two_stage

        return two_stage(self, endogenous, instruments)

    def to_frame(self, library: str = "polars", alpha: float = 0.05) -> Any:
        """The table of coefficients as a "polars", "pandas" or "pyarrow" frame."""
        columns = {
            name: list(getattr(self, name).values()) for name in ("params", "bse", "tvalues", "pvalues")
        }
        intervals = self.conf_int(alpha).values()
        columns["ci_lower"], columns["ci_upper"] = ([bounds[side] for bounds in intervals] for side in (0, 1))
        return term_frame(self.names, columns, library)

    def to_dict(self, alpha: float = 0.05) -> dict[str, Any]:
        """The summary's numbers for JSON, under their attributes' names: names are text, and NaN is None."""
        texts = dict(zip(self.names, as_texts(self.names), strict=True))
        content: dict[str, Any] = {"target": str(self.target), "cov_type": self.cov_type}
        for column in ("params", "bse", "tvalues", "pvalues"):
            content[column] = {texts[name]: json_number(v) for name, v in getattr(self, column).items()}
        content["conf_int"] = {texts[n]: list(map(json_number, b)) for n, b in self.conf_int(alpha).items()}
        content["alpha"] = float(alpha)
        content |= {figure: json_number(getattr(self, figure)) for figure in _FIGURES}
        content["aliased"], content["filled"] = ([texts[n] for n in ns] for ns in (self.aliased, self.filled))
        content["dropped"] = dict(zip(as_texts(list(self.dropped)), self.dropped.values(), strict=True))
        return content | {"notes": self.notes}


def result_of(solution: Solution, schema: Schema, cov_type: str = "nonrobust") -> Result:
    return Result(solution, with_cov_type(solution, classical(solution), cov_type), schema)
