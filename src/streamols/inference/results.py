"""The results of several keys or targets, as one table; and p-values that allow for the number of tests."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.groups import rows_by_code
from ..data.keys import factorize_column
from ..data.tables import as_texts, frame_of
from ..data.values import Cell, Data, one_of
from .cross_validation import CrossValidation
from .distributions import ratio, t_critical, t_pvalue
from .result import Result, regression_in

ADJUSTED = "pvalues_adjusted"


class Fit(NamedTuple):
    key: dict[str, Cell]  # empty unless there is a fit for each key
    result: Result
    search: CrossValidation | None = None  # that chose its penalty


class Results(dict[Hashable, Result]):
    """What `regress` gives for several fits: a dict of `Result`s by key, by target, or by (key, target)."""

    _fits: Sequence[Fit] = ()

    @staticmethod
    def of(fits: Sequence[Fit], has_targets: bool) -> "Results":
        results = Results()
        results._fits = fits
        for key, result, _ in fits:
            values = tuple(key.values())
            name = values[0] if len(values) == 1 else values
            results[result.target if not key else (name, result.target) if has_targets else name] = result
        return results

    def to_frame(self, library: str = "polars", alpha: float = 0.05, *, adjust: str | None = None) -> Data:
        """A "polars", "pandas" or "pyarrow" frame with a row for each key, target and coefficient: the key columns,
        "target", the columns of `Result.to_frame`, and "nobs". If a key lacks a category's baseline, what is relative
        to that is NaN, so that a term means the same in every row.

        `adjust` adds "pvalues_adjusted": by "holm", or by "fdr_bh" for Benjamini and Hochberg's false discovery
        rate. Each term of the formula is one family of tests, over all its coefficients, keys and targets.
        """
        held = set(self.values())
        return tidy_frame([fit for fit in self._fits if fit.result in held], library, alpha, adjust)


def tidy_frame(
    fits: Sequence[Fit], library: str, alpha: float, adjust: str | None, with_target: bool = True
) -> Data:
    """`Results.to_frame`. The tests of all the fits are made at once."""
    labels: dict[Hashable, list[Cell]] = {name: [] for name in (fits[0].key if fits else ())}
    targets, terms, families, figures = [], [], [], [np.empty((4, 0))]
    regressions = [regression_in(fit.result) for fit in fits]
    levels = tuple({name for fit in regressions for name in fit.known if type(name) is tuple})
    baselines = set(regressions[0].schema.design.baselines(levels)[0]) if levels else set()
    for (key, result, _), fit in zip(fits, regressions, strict=True):
        solution, count = fit.solution, len(fit.names)
        table = np.empty((4, len(solution.labels)))
        table[0], table[1], table[2] = solution.coefficients, fit.standard_errors, fit.df_tests
        table[3] = solution.nobs
        if not fit.penalty.selects:
            table[:2, ~solution.kept] = np.nan
        if absent := baselines - fit.known:
            table[:2, _are_relative(solution.state.names, absent)] = np.nan
        figures.append(table[:, fit.first :])
        for name, value in key.items():
            labels[name] += [value] * count
        targets += [str(result.target)] * count
        terms += as_texts(fit.names)
        if adjust is not None:
            owners = {label: term for term, columns in fit.terms.items() for label in columns.values()}
            families += [owners.get(name, name) for name in fit.names]
    params, bse, df, nobs = np.hstack(figures)
    tvalues = ratio(params, np.nan if fits and fit.is_penalised else bse)
    distinct, places = np.unique(df, return_inverse=True)
    margins, pvalues = t_critical(alpha, distinct)[places] * bse, t_pvalue(tvalues, df)
    columns = {"target": np.array(targets, str)} if with_target else {}
    columns["term"] = np.array(terms, str)
    columns |= {"params": params, "bse": bse, "tvalues": tvalues, "pvalues": pvalues}
    if adjust is not None:
        columns[ADJUSTED] = adjusted(pvalues, families, adjust)
    columns |= {"ci_lower": params - margins, "ci_upper": params + margins}
    is_count = not (fits and (solution.method.frequency or solution.method.half_life))
    return frame_of(library, labels, columns | {"nobs": nobs.astype(np.int64) if is_count else nobs})


def _are_relative(columns: Sequence[Data], baselines: Collection[Data]) -> list[bool]:
    """For the intercept and then each column, whether its coefficient is relative to one of these baselines.

    It is if the fit crosses its term with that category. A dummy is named (numbers, categories, levels).
    """
    terms = [(name[0], set(name[1])) if type(name) is tuple else (name, set()) for name in ("", *columns)]
    lost = {name[1][0] for name in baselines}
    crossed = [("", lost), *(term for term in terms if term[1] & lost)]
    return [any(numbers == x and categories <= c for x, c in crossed) for numbers, categories in terms]


def adjusted(pvalues: np.ndarray, families: list[Hashable], method: str) -> np.ndarray:
    """Within each family, by Holm's (1979) step-down rule or Benjamini and Hochberg's (1995) step-up rule.

    pvalues, families: (tests,). A p-value of NaN is no test: it stays NaN, and is not counted.
    """
    is_holm, result = one_of("adjust", method, "holm", "fdr_bh") == "holm", pvalues.copy()
    codes, names = factorize_column(families, "term")
    for tests in rows_by_code(codes, len(names)):
        tests = tests[np.argsort(pvalues[tests])][: np.count_nonzero(~np.isnan(pvalues[tests]))]
        rising, ranks = pvalues[tests], np.arange(1, len(tests) + 1)
        if is_holm:
            result[tests] = np.maximum.accumulate(rising * ranks[::-1])
        else:
            result[tests] = np.minimum.accumulate((rising * len(tests) / ranks)[::-1])[::-1]
    return np.minimum(result, 1.0)
