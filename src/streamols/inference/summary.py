"""A result set out for its reader: as a table for a terminal or a notebook, as JSON, and for maketables."""

from __future__ import annotations

import html
import math
import textwrap
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from ..covariance.kinds import BY_CLUSTER
from ..data.tables import as_texts, term_frame
from ..data.values import INTERCEPT, Data, Name, Saved, shown, some
from .diagnostics import FitStatistics, durbin_watson, fit_statistics, keeps_order, ljung_box
from .distributions import ChiSquareTest, FTest
from .hypotheses import overall_test
from .regression import Names, Regression, listed
from .two_stage import first_stage_tests, is_overidentified, sargan, wu_hausman

if TYPE_CHECKING:
    from .result import Result

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
_LEGEND = "Significance: *** 0.001, ** 0.01, * 0.05, . 0.1"


def number(value: float, digits: int = 6) -> str:
    return "NaN" if math.isnan(value) else f"{value + 0.0:.{digits}g}"


def count(value: float) -> str:
    return f"{value:,.0f}" if value % 1 == 0 else f"{value:,.2f}"


def probability(p: float) -> str:
    return "<1e-300" if p < 1e-300 else number(p, 3)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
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


def _html_row(cells: list[str], tag: str, style: str = "") -> str:
    first, *others = map(escaped, cells)
    return f"<tr><th{style}>{first}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in others)}</tr>"


def _laid_out(title: str, rows: list[list[str]], figures: list[str], notes: list[str]) -> Summary:
    wrapped = [textwrap.fill(note, 100, subsequent_indent="  ", break_long_words=False) for note in notes]
    blocks = ([title], aligned(rows), figures, wrapped)
    summary = Summary("\n\n".join("\n".join(block) for block in blocks if block))
    body = "".join(_html_row(row, "td", ' style="text-align:left"') for row in rows[1:])
    table = f"<table><thead>{_html_row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    paragraphs = "".join(f"<p>{'<br>'.join(map(escaped, lines))}</p>" for lines in (figures, notes) if lines)
    summary._html = f"<div><p><b>{escaped(title)}</b></p>{table}{paragraphs}</div>"
    return summary


def _digits(estimate: float, error: float) -> int:
    """Enough for an estimate to differ from the bounds of its interval."""
    sharpness = abs(estimate) / error if error > 0 else 0.0
    return min(15, int(math.log10(sharpness)) + 3) if 1e4 <= sharpness < 1e13 else 6


def _coefficients(regression: Regression, alpha: float, hidden: Collection[Name]) -> list[list[str]]:
    bounds = [f"{100 * level:.6g}%" for level in (alpha / 2, 1 - alpha / 2)]
    rows = [["", "Estimate", "Std. Error", "t value", "Pr(>|t|)", *bounds, ""]]
    aliased, columns = set(regression.aliased), regression.table(alpha).values()
    for name in (name for name in regression.names if name not in hidden):
        estimate, error, t, p, *interval = (column[name] for column in columns)
        digits, stars = _digits(estimate, error), next((mark for level, mark in _STARS if p < level), "")
        cells = [number(estimate, digits), number(error), number(t, 4), probability(p)]
        cells += [number(bound, digits) for bound in interval]
        rows.append([shown(name), *(["aliased", *[""] * 5] if name in aliased else cells), stars])
    valid_columns = 2 if regression.penalty.selects else 3
    return [[*row[:valid_columns], ""] for row in rows] if regression.is_penalised else rows


def f_line(test: FTest) -> str:
    freedom = f"{test.df_num} and {count(test.df_denom)} degrees of freedom"
    return f"{number(test.fvalue, 4)} on {freedom}, p-value: {probability(test.pvalue)}"


def _figures(regression: Regression) -> Iterator[str]:
    solution, figures = regression.solution, fit_statistics(regression)

    def rsquared(kind: str, plain: float, adjusted: float) -> str:
        return f"{kind}: {number(plain)}" + f", adjusted: {number(adjusted)}" * (not regression.is_penalised)

    freedom = f"{count(solution.df_resid)} degrees of freedom (sigma2: {number(solution.sigma2)})"
    yield f"Residual standard error: {number(math.sqrt(solution.sigma2))} on {freedom}"
    kind = "Within R²" if regression.absorbed else "R²" if regression.has_constant else "Uncentred R²"
    yield rsquared(kind, figures.rsquared, figures.rsquared_adj)
    if regression.absorbed:
        yield rsquared("R² with the effects", figures.rsquared_overall, figures.rsquared_overall_adj)
    if not regression.is_penalised and (overall := overall_test(regression)).df_num:
        yield f"F statistic: {f_line(overall)}"
    if not math.isnan(figures.aic):
        llf, aic, bic = (number(figure, 8) for figure in (figures.llf, figures.aic, figures.bic))
        yield f"Log-likelihood: {llf}, AIC: {aic}, BIC: {bic}"
    if keeps_order(regression):
        statistic, test = number(durbin_watson(regression), 4), ljung_box(regression)
        yield f"Durbin-Watson: {statistic}, Ljung-Box p-value to lag {test.df}: {probability(test.pvalue)}"


def _title(regression: Regression) -> str:
    penalty, solution, covariance = regression.penalty, regression.solution, regression.covariance
    kinds = [["least squares", "ridge"], ["lasso", "elastic net"]]
    method = "two-stage" if regression.instruments else kinds[penalty.l1 > 0][solution.method.l2 > 0]
    rows = f"{count(solution.nobs)} observation{'s' * (solution.nobs != 1)}"
    method = ("non-negative " * penalty.nonnegative + method).capitalize()
    title = f"{method} fit of {shown(regression.schema.target)}: {rows}"
    return title + f", {covariance.name} standard errors" * (bool(covariance.allows) and not penalty.selects)


def summarise(regression: Regression, alpha: float, hide: Names) -> Summary:
    hidden: set[Name] = set()
    for name in [] if hide is None else listed(hide):
        hidden.update(regression.columns([name], [INTERCEPT][regression.first :]).values())
    rows = _coefficients(regression, alpha, hidden)
    lines = [f"Hidden from the table: {len(hidden):,} coefficient{'s' * (len(hidden) > 1)}"] * bool(hidden)
    lines += [_LEGEND] * any(row[-1] for row in rows)
    notes = list(map(shown, notes_on(regression)))
    return _laid_out(_title(regression), rows, [*lines, *_figures(regression)], notes)


WEAK = 10.0  # Staiger and Stock's rule of thumb for a first-stage F


def _on_instruments(regression: Regression) -> Iterator[str]:
    if not (made_from := regression.instruments):
        return
    yield f"Instrumented: {some(made_from.endogenous.values())}, by {some(made_from.excluded.values())}."
    # Instruments can be strong for each of several features, and yet unable to tell them apart.
    is_conditional = len(made_from.endogenous) > 1
    for name, test in first_stage_tests(regression, is_conditional).items():
        warning = f" Under {WEAK:g}: the instruments are weak, and the fit unreliable." * (test.fvalue < WEAK)
        yield f"First-stage F of {name}{', given the others' * is_conditional}: {f_line(test)}.{warning}"
    yield f"Wu-Hausman F: {f_line(wu_hausman(regression))}."
    if is_overidentified(regression):
        statistic, pvalue, df = sargan(regression)
        yield f"Over-identification chi-squared: {statistic:.4g} on {df} degrees of freedom, p-value: {pvalue:.3g}."


def _on_the_clusters(regression: Regression) -> Iterator[str]:
    if few := {} if regression.is_penalised else regression.effective_clusters:
        yield (
            f"Few effective clusters: {some(f'{name} ({size:.3g})' for name, size in few.items())}. Such an error "
            "tends to be too small, so its test and interval have that number less one as degrees of freedom. "
            "`df='clusters'` gives fixest's p-values."
        )
    solution = regression.solution
    if negative := list(compress(solution.labels, regression.uncertainty.was_negative(solution.root))):
        yield f"No test for {some(negative)}: its variance was negative before that repair. Cluster in one way."


def _on_the_effects(regression: Regression) -> Iterator[str]:
    if not (absorbed := regression.absorbed):
        return
    sizes = some(f"{name} ({size:,})" for name, size in zip(absorbed.effects, absorbed.sizes, strict=True))
    yield f"Fixed effects absorbed: {sizes}."
    redundancy = absorbed.redundancy
    if redundancy.count >= len(absorbed.levels):
        yield f"They are nested, or fall into parts that no row joins, so {redundancy.count:,} levels are redundant."
    if not redundancy.is_complete:
        yield "More may be. If so, the degrees of freedom are too few, and sigma2 and the classical errors too large."
    if absorbed.singletons:
        yield f"Singletons left out, each the only row of its effect: {absorbed.singletons:,}."


def _on_the_rows(regression: Regression) -> Iterator[str]:
    ledger = regression.schema.ledger
    if regression.rows.where:
        yield f"Rows where: {'; '.join(regression.rows.where)}."
    if ledger.n_missing:
        cells = some(f"{name}: {missing:,}" for name, missing in ledger.missing.items())
        yield f"Rows dropped for missing values: {ledger.n_missing:,}" + f" ({cells})" * bool(cells) + "."
        if regression.covariance.name == "HAC" and regression.covariance.time is None:
            yield "The series closes up over them, since a lag counts the rows that were learned."
    if ledger.invalid:
        cells = some(f"{name}: {count:,}" for name, count in ledger.invalid.items())
        yield f"Rows dropped as invalid: {ledger.n_invalid:,} ({cells})."
    if ledger.n_late:
        span = "window" if regression.schema.spec.window else "half-life"
        yield f"Rows dropped as too late for the {span}: {ledger.n_late:,}."
    if ledger.n_stray:
        yield f"Rows set aside for a stray time, far ahead of their neighbours': {ledger.n_stray:,}."
    if ledger.n_outliers:
        yield f"Rows set aside as outliers: {ledger.n_outliers:,}."
    if regression.filled:
        yield f"Absent from some rows, and taken as 0 there: {some(regression.filled)}."


def _on_the_fit(regression: Regression) -> Iterator[str]:
    solution, method = regression.solution, regression.solution.method
    if solution.lacks_rows:
        outcome = "nothing is estimated yet, and the prediction is the target's mean"
        yield f"There are fewer rows than min_periods = {count(method.min_periods)}, so {outcome}."
        return
    if solution.nobs and (constant := [term for term, columns in regression.terms.items() if not columns]):
        yield f"No coefficient, since every row has the same level: {some(constant)}."
    if solution.nobs and regression.aliased:
        earlier = "the effects and " * bool(regression.absorbed) + "the features before it"
        yield f"Aliased (constant, or explained by {earlier}): {some(regression.aliased)}."
    if not solution.df_resid > 0:
        yield "There are too few rows to estimate the error variance."
    elif solution.rss <= 1e-28 * solution.tss and solution.tss > 0:
        yield "The residuals are under 1e-14 of the fit, too small to measure: the fit is perfect."
    elif regression.uncertainty.df and not regression.penalty.selects:
        is_blind = regression.uncertainty.is_blind_to(solution.root)
        if lacking := list(compress(solution.labels, is_blind)):
            yield f"No standard error for {some(lacking)}: {regression.uncertainty.why_blind}."
        is_lost = np.isnan(regression.standard_errors) & solution.kept & ~is_blind
        if lacking := list(compress(solution.labels, is_lost)):
            example = "as when a cluster, a time or a row has a coefficient to itself"
            cause = f"every score that bears on it is 0 by construction, {example}"
            yield f"No standard error for {some(lacking)}: {cause}."


def _on_the_penalty(regression: Regression) -> Iterator[str]:
    method, penalty = regression.solution.method, regression.penalty
    sizes = [f"{name} = {size:g}" for name, size in (("l1", penalty.l1), ("l2", method.l2)) if size]
    setting = " and ".join(sizes) + " in standardised units" * bool(penalty.standardize and sizes)
    if penalty.selects:
        setting = " and ".join(filter(None, [setting, "no negative slope" * penalty.nonnegative]))
        slopes = regression.solution.coefficients[1:]
        yield (
            f"With {setting}, {int((slopes == 0).sum()):,} of {len(slopes):,} slopes are 0. The data chose which, so "
            "no standard error, p-value or interval is valid, here or in a refit of the others to the same rows."
        )
    elif method.l2:
        goal = "the prior" if method.prior.keys() & set(regression.names) else "0"
        yield (
            f"With {setting} the estimates are biased towards {goal}. The standard errors show their spread but "
            "not that bias, so they give no p-values or intervals, and sigma2 errs high."
        )


def notes_on(regression: Regression) -> list[str]:
    return [
        *_on_instruments(regression),
        *regression.uncertainty.notes,
        *_on_the_clusters(regression),
        *regression.schema.design.notes(regression.known),
        *_on_the_effects(regression),
        *_on_the_rows(regression),
        *_on_the_fit(regression),
        *_on_the_penalty(regression),
    ]


_ROW_COUNTS = "nobs", "n_dropped", "n_missing", "n_invalid", "n_late", "n_stray", "n_outliers", "n_singletons"
_FREEDOM = "rank", "absorbed", "df_resid", "df_inference"
_FIGURES = *_ROW_COUNTS, *_FREEDOM, "l1", "l2", "ssr", "sigma2", "fvalue", "f_pvalue", *FitStatistics._fields


def _json_number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return (value if isinstance(value, int) else float(value)) if math.isfinite(value) else None


def _json_test(test: FTest | ChiSquareTest) -> Saved:
    return {name: _json_number(value) for name, value in test._asdict().items()}


def as_json(result: Result, regression: Regression, alpha: float) -> Saved:
    texts = dict(zip(result.names, as_texts(result.names), strict=True))
    content: Saved = {"target": str(result.target), "cov_type": result.cov_type}
    for name, column in regression.table(alpha).items():
        content[name] = {texts[label]: _json_number(value) for label, value in column.items()}
    lower, upper = content.pop("ci_lower"), content.pop("ci_upper")
    content |= {"conf_int": {text: [lower[text], upper[text]] for text in lower}, "alpha": float(alpha)}
    content |= {name: _json_number(getattr(result, name)) for name in _FIGURES}
    content |= {name: [texts[label] for label in getattr(result, name)] for name in ("aliased", "filled")}
    content["dropped"] = dict(zip(as_texts(list(result.dropped)), result.dropped.values(), strict=True))
    if absorbed := regression.absorbed:
        content["effects"] = dict(zip(absorbed.effects, absorbed.sizes, strict=True))
    if few := result.effective_clusters:
        content["effective_clusters"] = {texts[name]: count for name, count in few.items()}
    if keeps_order(regression):
        content["durbin_watson"] = _json_number(result.durbin_watson)
        content["acorr_ljungbox"] = _json_test(result.acorr_ljungbox())
    if regression.instruments:
        content["instruments"] = list(map(str, regression.instruments.excluded.values()))
        content["first_stage_f"] = {str(name): _json_test(f) for name, f in result.first_stage_f.items()}
        content["wu_hausman"] = _json_test(result.wu_hausman())
    return content | {"notes": result.notes}


def as_frame(regression: Regression, library: str, alpha: float) -> Data:
    columns = {name: list(column.values()) for name, column in regression.table(alpha).items()}
    return term_frame(regression.names, columns, library)


def maketables_coefficients(regression: Regression) -> Data:
    lower, upper = (bounds[regression.first :] for bounds in regression.bounds(0.1))
    table = as_frame(regression, "pandas", 0.05).set_axis(["b", "se", "t", "p", "ci95l", "ci95u"], axis=1)
    return table.assign(ci90l=lower, ci90u=upper)


def maketables_statistic(result: Result, regression: Regression, key: str) -> float | str | None:
    figures = {name: getattr(result, name) for name in _FIGURES} | {"se_type": result.cov_type}
    figures |= {"N": result.nobs, "ll": result.llf, "rmse": math.sqrt(result.sigma2_ml)}
    figures |= {"r2": result.rsquared_overall, "adj_r2": result.rsquared_overall_adj}
    if regression.absorbed:
        figures |= {"r2_within": figures["rsquared"], "adj_r2_within": figures["rsquared_adj"]}
    if (clusters := regression.uncertainty.clusters) and regression.covariance.name in BY_CLUSTER:
        figures |= {"se_type": f"by: {'+'.join(clusters)}", "n_clusters": min(clusters.values())}
    if regression.instruments and key == "fstat_1st":
        figures[key] = min(test.fvalue for test in first_stage_tests(regression, conditional=True).values())
    return None if (value := figures.get(key)) != value else value
