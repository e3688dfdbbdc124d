"""The coefficients and their uncertainty: the part of a result that all the others build on."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from ..errors import StreamolsError
from ..inputs.values import Name
from ..schema import Schema
from ..solve import Solution
from .distributions import ratio, t_critical, t_pvalue
from .uncertainty import Uncertainty


def unknown_name(name: Name, known: Iterable[Name]) -> StreamolsError:
    shown = [repr(label) for label in known]
    close = difflib.get_close_matches(repr(name), shown, 1) if len(shown) > 10 else shown
    hint = f"; it has {', '.join(close)}" + (f" and {len(shown) - 1} more" if len(shown) > 10 else "")
    return StreamolsError(f"the fit has no {name!r}{hint if close else ''}")


class Estimates:
    """Nothing is worked out until it is asked for, and every answer is a new object."""

    _solution: Solution
    _uncertainty: Uncertainty
    _schema: Schema
    _least_squares = True  # whether the residuals are those of the target on the features

    def __init__(self, solution: Solution, uncertainty: Uncertainty, schema: Schema) -> None:
        vars(self).update(_solution=solution, _uncertainty=uncertainty, _schema=schema)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError("a result cannot be changed")

    __delattr__ = __setattr__

    @property
    def _first(self) -> int:
        """Where the coefficients start in the solution's arrays."""
        return 0 if self._solution.method.intercept else 1

    @property
    def _df_tests(self) -> float:
        """NaN under a penalty, whose bias voids every p-value and interval."""
        df = self._uncertainty.df_inference
        return df if df > 0 and not self.l2 else math.nan

    def _by_name(self, values: np.ndarray) -> dict[Name, float]:
        solution, first = self._solution, self._first
        if solution.rank + first < len(values):
            values = np.where(solution.kept, values, np.nan)
        return dict(zip(solution.labels[first:], values.tolist()[first:], strict=True))

    def _refuse_penalty(self, what: str) -> None:
        if self.l2:
            raise StreamolsError(f"{what} is not valid with l2 > 0, which biases the fit; use refit(l2=0)")

    def _require(self, what: str, *cov_types: str) -> None:
        """Refuse what holds only for least squares on independent rows, with one of these covariances."""
        if not self._least_squares:
            raise StreamolsError(f"{what} is not available for two-stage least squares")
        if self.cov_type not in cov_types:
            needed = " or ".join(map(repr, cov_types))
            raise StreamolsError(f"{what} needs a result whose cov_type is {needed}, not {self.cov_type!r}")

    @property
    def names(self) -> list[Name]:
        """The coefficients' names, in order."""
        return list(self._solution.labels[self._first :])

    @property
    def target(self) -> Name:
        return self._schema.target

    @property
    def l2(self) -> float:
        return self._solution.method.l2

    @property
    def cov_type(self) -> str:
        return self._uncertainty.cov_type

    @property
    def params(self) -> dict[Name, float]:
        """The coefficients; NaN for an aliased one."""
        return self._by_name(self._solution.coefficients)

    @property
    def _errors(self) -> np.ndarray:
        return self._uncertainty.standard_errors(self._solution.root)

    @property
    def bse(self) -> dict[Name, float]:
        """The coefficients' standard errors."""
        return self._by_name(self._errors)

    @property
    def _tvalues(self) -> np.ndarray:
        return ratio(self._solution.coefficients, math.nan if self.l2 else self._errors)

    @property
    def tvalues(self) -> dict[Name, float]:
        return self._by_name(self._tvalues)

    @property
    def pvalues(self) -> dict[Name, float]:
        """Two-sided, from Student's t on `df_inference` degrees of freedom."""
        return self._by_name(t_pvalue(self._tvalues, self._df_tests))

    def conf_int(self, alpha: float = 0.05) -> dict[Name, tuple[float, float]]:
        """The bounds of each coefficient's 1 − alpha confidence interval."""
        margins = self._by_name(t_critical(alpha, self._df_tests) * self._errors)
        return {name: (value - margins[name], value + margins[name]) for name, value in self.params.items()}

    def cov_params(self) -> dict[Name, dict[Name, float]]:
        """The coefficients' covariance, by name and name."""
        covariance = self._uncertainty.covariance(self._solution.root)
        covariance[~self._solution.kept] = np.nan
        return dict(zip(self.names, map(self._by_name, covariance[self._first :]), strict=True))

    @property
    def nobs(self) -> float:
        """The number of rows, or with frequency weights their total."""
        return self._uncertainty.nobs

    @property
    def rank(self) -> int:
        """How many coefficients the data determine, counting the intercept."""
        return self._solution.rank

    @property
    def absorbed(self) -> int:
        """How many fixed effects were fitted and taken out."""
        return self._uncertainty.absorbed

    @property
    def df_resid(self) -> float:
        return self._uncertainty.df_resid

    @property
    def df_inference(self) -> float:
        """The degrees of freedom of tests and intervals: `df_resid`, but for clusters and decay."""
        return self._uncertainty.df_inference

    @property
    def sigma2(self) -> float:
        """The unbiased estimate of the error variance; NaN until there are more rows than coefficients."""
        return self._uncertainty.sigma2

    @property
    def aliased(self) -> list[Name]:
        """The features that earlier ones explain, and that have no coefficient of their own."""
        pairs = zip(self._solution.labels[1:], self._solution.kept[1:].tolist(), strict=True)
        return [label for label, kept in pairs if not kept]

    @property
    def _labels(self) -> dict[Name, Name]:
        """The name that users know each of the state's columns by."""
        return dict(zip(self._solution.state.names, self._solution.labels[1:], strict=True))

    @property
    def n_dropped(self) -> int:
        """How many rows were skipped for a missing value."""
        return self._schema.ledger.n_dropped

    @property
    def dropped(self) -> dict[Name, int]:
        """Missing cells, by column."""
        return dict(self._schema.ledger.dropped)

    @property
    def filled(self) -> list[Name]:
        """The features that were absent from some rows, and were taken as 0 there."""
        filled = self._schema.ledger.filled if self._schema.design.open else ()
        return [label for name, label in self._labels.items() if name in filled]
