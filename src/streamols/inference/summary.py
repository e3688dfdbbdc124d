"""A result as a table, for a terminal and for a notebook."""

from __future__ import annotations

import html
import math
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..inputs.values import Name
from .distributions import FTest

if TYPE_CHECKING:
    from .result import Result

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
_LEGEND = "Significance: *** 0.001, ** 0.01, * 0.05, . 0.1"


def shown(name: Name) -> str:
    """A name with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def some(items: Iterable[Name], limit: int = 20) -> str:
    texts = list(map(shown, items))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def number(value: float, digits: int = 6) -> str:
    return "NaN" if math.isnan(value) else f"{value + 0.0:.{digits}g}"


def count(value: float) -> str:
    return f"{value:,.0f}" if value % 1 == 0 else f"{value:,.2f}"


def probability(p: float) -> str:
    return "<1e-300" if p < 1e-300 else number(p, 3)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first and last columns go to the left, and the numbers between them to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        numbers = (gap + cell for gap, cell in zip(gaps[1:-1], row[1:-1], strict=True))
        lines.append("  ".join([row[0] + gaps[0], *numbers, row[-1]]).rstrip())
    return lines


class Summary(str):
    """Text that shows as it is at a prompt, and as a table in a notebook."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def escaped(text: str) -> str:
    # Notebooks typeset what stands between two dollar signs of one text node.
    return html.escape(text).replace("$", "<span>$</span>")


def _laid_out(title: str, rows: list[list[str]], figures: list[str], notes: list[str]) -> Summary:
    wrapped = [textwrap.fill(note, 100, subsequent_indent="  ", break_long_words=False) for note in notes]
    blocks = ([title], aligned(rows), figures, wrapped)
    summary = Summary("\n\n".join("\n".join(block) for block in blocks if block))
    head = "".join(f"<th>{escaped(cell)}</th>" for cell in rows[0])
    body = "".join(
        f'<tr><th style="text-align:left">{escaped(row[0])}</th>'
        + "".join(f"<td>{escaped(cell)}</td>" for cell in row[1:])
        + "</tr>"
        for row in rows[1:]
    )
    paragraphs = "".join(f"<p>{'<br>'.join(map(escaped, lines))}</p>" for lines in (figures, notes) if lines)
    summary._html = (
        f"<div><p><b>{escaped(title)}</b></p>"
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{paragraphs}</div>"
    )
    return summary


def _digits(estimate: float, error: float) -> int:
    """Enough for an estimate to differ from the bounds of its interval."""
    sharpness = abs(estimate) / error if error > 0 else 0.0
    return min(15, int(math.log10(sharpness)) + 3) if 1e4 <= sharpness < 1e13 else 6


def _coefficients(result: Result, alpha: float) -> list[list[str]]:
    bounds = [f"{100 * level:.6g}%" for level in (alpha / 2, 1 - alpha / 2)]
    rows = [["", "Estimate", "Std. Error", "t value", "Pr(>|t|)", *bounds, ""]]
    aliased = set(result.aliased)
    columns = (result.params, result.bse, result.tvalues, result.pvalues, result.conf_int(alpha))
    for name, estimate, error, t, p, interval in zip(
        result.names, *(c.values() for c in columns), strict=True
    ):
        digits, stars = _digits(estimate, error), next((mark for level, mark in _STARS if p < level), "")
        cells = [number(estimate, digits), number(error), number(t, 4), probability(p)]
        cells += [number(bound, digits) for bound in interval]
        rows.append([shown(name), *(["aliased", *[""] * 5] if name in aliased else cells), stars])
    return [[*row[:3], ""] for row in rows] if result.l2 else rows


def f_line(test: FTest) -> str:
    freedom = f"{test.df_num} and {count(test.df_denom)} degrees of freedom"
    return f"{number(test.fvalue, 4)} on {freedom}, p-value: {probability(test.pvalue)}"


def _figures(result: Result, overall: FTest, centred: bool) -> list[str]:
    kind = "Within R²" if result.absorbed else "R²" if centred else "Uncentred R²"
    lines = [
        f"Residual standard error: {number(math.sqrt(result.sigma2))} on {count(result.df_resid)} degrees of "
        f"freedom (sigma2: {number(result.sigma2)})",
        f"{kind}: {number(result.rsquared)}" + f", adjusted: {number(result.rsquared_adj)}" * (not result.l2),
    ]
    if overall.df_num and not result.l2:
        lines.append(f"F statistic: {f_line(overall)}")
    if not math.isnan(result.aic):
        llf, aic, bic = (number(figure, 8) for figure in (result.llf, result.aic, result.bic))
        lines.append(f"Log-likelihood: {llf}, AIC: {aic}, BIC: {bic}")
    return lines


def notes_on(result: Result) -> list[str]:
    """What a reader should know of the data and of the method."""
    notes = []
    if result.absorbed:
        notes.append(f"Fixed effects absorbed: {result.absorbed:,}.")
    if result.n_dropped:
        cells = some(f"{name}: {missing:,}" for name, missing in result.dropped.items())
        notes.append(
            f"Rows dropped for missing values: {result.n_dropped:,}" + f" ({cells})" * bool(cells) + "."
        )
    if result.filled:
        notes.append(f"Absent from some rows, and taken as 0 there: {some(result.filled)}.")
    if result.aliased and result.nobs:
        notes.append(f"Aliased (constant, or explained by the features before it): {some(result.aliased)}.")
    if not result.df_resid > 0:
        notes.append("There are too few rows to estimate the error variance.")
    elif result.ssr <= 1e-28 * result.ess and result.ess > 0:
        notes.append(
            "The residuals are under 1e-14 of the fit, too small to measure. Either the fit is perfect, or an "
            "extreme value, such as a code for missing, swamps the other rows and the estimates cannot be trusted."
        )
    if result.l2:
        notes.append(
            f"With l2 = {result.l2:g} the estimates are biased towards 0. The standard errors show their "
            "spread but not that bias, so there are no p-values or intervals, and sigma2 errs high."
        )
    return notes


def summarise(result: Result, method: str, overall: FTest, centred: bool, alpha: float) -> Summary:
    title = f"{method} of {shown(result.target)}: {count(result.nobs)} observation{'s' * (result.nobs != 1)}"
    if result.cov_type != "nonrobust":
        title += f", {result.cov_type} standard errors"
    rows = _coefficients(result, alpha)
    legend = [_LEGEND] * any(row[-1] for row in rows)
    return _laid_out(title, rows, legend + _figures(result, overall, centred), list(map(shown, result.notes)))
