"""Pictures of a fit. Each function draws on a new matplotlib figure, and returns it."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from .data.formulas.design import FormulaDesign, Periods
from .data.tables import Table, series_source, target_source
from .data.values import INTERCEPT, Data, Name
from .errors import StreamolsError, required
from .inference.cross_validation import CrossValidation
from .inference.path import Cusum, Path
from .inference.result import Result, regression_in

required("plot", "matplotlib")

from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_INK, _ALARM, _GREY = "#1f5fa8", "#c0392b", "#777777"
_BAND: Data = {"color": _INK, "linewidth": 0}
_BELOW: Data = {"loc": "outside lower center", "frameon": False}  # for a legend
_MOST_POINTS = 5000
MOST_PANELS = 12


def _figure(title: str = "", panels: int = 1, height: float = 4.0) -> tuple[Figure, np.ndarray]:
    figure = pyplot.figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    axes[0].set_title(title, loc="left")
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _text(name: Name) -> str:
    """A name that matplotlib will not read as mathematics."""
    return str(name).replace("$", r"\$")


def _percent(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def _thinned(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, min(length, _MOST_POINTS)).astype(int))


def paths(path: Path, names: Sequence[Name] | None = None, t: Data = None, alpha: float = 0.05) -> Figure:
    """Each coefficient against the row, or against `t`; with normal bands if the path has standard errors."""
    names = path.names if names is None else list(names)
    if unknown := [name for name in names if name not in path.names]:
        raise StreamolsError(f"the path has no coefficient {unknown[0]!r}; it has {path.names}")
    if not 0 < len(names) <= MOST_PANELS:
        raise StreamolsError(f"choose from 1 to {MOST_PANELS} of the coefficients with names=")
    rows = _thinned(len(path.params))
    across = rows if t is None else np.asarray(t)[rows]
    title = "Coefficients" + f", with {_percent(alpha)} bands" * (path.bse is not None)
    figure, panels = _figure(title, len(names), 0.8 + 1.6 * len(names))
    for name, panel in zip(names, panels, strict=True):
        column = path.names.index(name)
        low = high = values = path.params[rows, column]
        if path.bse is not None:
            reach = NormalDist().inv_cdf(1 - alpha / 2) * path.bse[rows, column]
            low, high = values - reach, values + reach
            panel.fill_between(across, low, high, alpha=0.2, **_BAND)
        panel.plot(across, values, color=_INK, linewidth=1.2)
        panel.set_ylabel(_text(name))
        # The first few fits swing widely, and would flatten the rest.
        settled = np.array([low, high])[:, len(rows) // 20 :]
        if (settled := settled[np.isfinite(settled)]).size and (margin := np.ptp(settled) / 10):
            panel.set_ylim(settled.min() - margin, settled.max() + margin)
    panels[-1].set_xlabel("row" if t is None else "time")
    return figure


def cusum(test: Cusum) -> Figure:
    """The running sum of recursive residuals between its bounds."""
    figure, (panel,) = _figure(f"CUSUM of recursive residuals (p = {test.pvalue:.2g})")
    shown = _thinned(len(test.rows))
    rows, bounds = test.rows[shown], test.bounds[shown]
    panel.plot(rows, test.cusum[shown], color=_INK, linewidth=1.2, label="CUSUM")
    panel.plot(rows, bounds, "--", color=_GREY, label=f"{_percent(test.alpha)} bounds")
    panel.plot(rows, -bounds, "--", color=_GREY)
    if (crossing := test.first_crossing) is not None:
        panel.axvline(crossing, color=_ALARM, linewidth=1, label=f"crossed at row {crossing}")
    panel.set_xlabel("row")
    figure.legend(ncols=3, **_BELOW)
    return figure


def fitted_line(result: Result, X: Data, y: Data = None, alpha: float = 0.05) -> Figure:
    """A model of one input: its fit and intervals over the range of X's one column, and the points if y is given."""
    table = Table(X)
    if len(table.names) != 1 or not table.length:
        raise StreamolsError("a fitted line needs an X with rows and just one column")
    (name,) = table.names
    x = series_source(table.column(name), name)(0, table.length)
    grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
    bands = result.predict_interval_many(grid if table.library == "numpy" else {name: grid}, alpha=alpha)
    figure, (panel,) = _figure()
    for prefix, opacity, label in (("obs", 0.12, "prediction"), ("mean", 0.35, "confidence")):
        low, high = bands[f"{prefix}_ci_lower"], bands[f"{prefix}_ci_upper"]
        panel.fill_between(grid, low, high, alpha=opacity, label=f"{_percent(alpha)} {label}", **_BAND)
    if y is not None:
        shown = _thinned(table.length)
        observed = target_source(y, "y", table)(0, table.length)
        panel.scatter(x[shown], observed[shown], s=8, color=_GREY, alpha=0.6, linewidths=0)
    panel.plot(grid, bands["mean"], color=_INK, label="fit")
    panel.set(xlabel=_text(name), ylabel=_text(result.target))
    figure.legend(ncols=3, **_BELOW)
    return figure


def coefficients(result: Result, alpha: float = 0.05, intercept: bool = False) -> Figure:
    """Each estimate with its confidence interval. The intercept, on a scale of its own, only if asked for."""
    names = [name for name in result.params if intercept or name != INTERCEPT] or list(result.params)
    title = f"Coefficients, with {_percent(alpha)} confidence intervals"
    figure, (panel,) = _figure(title, height=min(1.3 + 0.35 * len(names), 60))
    estimates, intervals = result.params, result.conf_int(alpha)
    for row, name in enumerate(names):
        panel.plot(intervals[name], [row, row], color=_INK, linewidth=2)
        panel.plot(estimates[name], row, "o", color=_INK)
    panel.axvline(0, color=_GREY, linewidth=1)
    panel.set_yticks(range(len(names)), [_text(n) + " (aliased)" * math.isnan(estimates[n]) for n in names])
    panel.set_ylim(len(names) - 0.5, -0.5)
    return figure


def event_studies(result: Result) -> dict[Name, Periods]:
    """The terms that `event_study` can draw."""
    fit = regression_in(result)
    return fit.schema.design.event_studies(fit.known) if isinstance(fit.schema.design, FormulaDesign) else {}


def event_study(result: Result, term: str | None = None, alpha: float = 0.05) -> Figure:
    """The coefficients of a term such as i(period, treat, ref=5) against time, with the reference period at 0.

    `term` says which, if the formula has several.
    """
    studies, labels = event_studies(result), regression_in(result).labels
    chosen = [name for name in studies if term is None or "".join(term.split()) == "".join(str(name).split())]
    if not studies:
        example = "i(period, treat, ref=5)"
        raise StreamolsError(f"an event study needs a term with a reference period, such as {example}")
    if len(chosen) != 1:
        raise StreamolsError(f"choose one of the terms {list(studies)} with term=")
    (category, columns, reference), estimates = studies[chosen[0]], result.params
    if not math.isnan(estimates.get(labels.get(columns.get(reference)), math.nan)):
        raise StreamolsError(f"{chosen[0]} estimates its baseline too; write it as i(..., ref={reference!r})")
    names, intervals = [labels.get(column) for column in columns.values()], result.conf_int(alpha)
    times = [_text(level) if isinstance(level, str) else level for level in columns]
    at_reference = times[list(columns).index(reference)]
    low, high = np.array([intervals.get(name, (math.nan, math.nan)) for name in names]).T
    title = f"Against {category} {reference}, with {_percent(alpha)} confidence intervals"
    figure, (panel,) = _figure(_text(title))
    panel.plot(times, [estimates.get(name, math.nan) for name in names], "o", color=_INK)
    panel.vlines(times, low, high, color=_INK, linewidth=1.5)
    panel.axhline(0, color=_GREY, linewidth=1, zorder=0)
    panel.axvline(at_reference, color=_GREY, linewidth=1, linestyle="--", zorder=0)
    panel.plot([at_reference], [0], "o", color=_INK, markerfacecolor="white")
    if isinstance(reference, str) or all(isinstance(time, int | float) and time % 1 == 0 for time in times):
        panel.xaxis.set_major_locator(MaxNLocator(8 if isinstance(reference, str) else 16, integer=True))
    panel.set(xlabel=_text(category), ylabel=f"effect on {_text(result.target)}")
    return figure


def cross_validation(search: CrossValidation) -> Figure:
    """The held-out error, with a band of one standard error, and the slopes, against the penalty that varies."""
    name = "l2" if search.l2[0] > search.l2[-1] or not search.l1.any() else "l1"
    penalties, best = getattr(search, name), getattr(search.best, name)
    slopes = [n != INTERCEPT for n in search.names]
    title = f"Leaving out each of {search.mse_path.shape[1]:,} groups: best at {name} = {best:.3g}"
    figure, (errors, coefficients) = _figure(title, 2, 6.0)
    low, high = search.mse - search.mse_se, search.mse + search.mse_se
    errors.fill_between(penalties, low, high, alpha=0.2, **_BAND)
    errors.plot(penalties, search.mse, color=_INK, linewidth=1.2)
    lines = coefficients.plot(penalties, search.params[:, slopes], linewidth=1)
    if 0 < len(lines) <= 10:  # as many as there are colours
        labels = [_text(n) for n in search.names if n != INTERCEPT]
        figure.legend(lines, labels, ncols=5, **_BELOW)
    for panel, label in ((errors, "mean squared error"), (coefficients, "slopes")):
        panel.axvline(best, color=_ALARM, linewidth=1)
        panel.set_ylabel(label)
    coefficients.set_xlabel(name)
    if penalties.all():
        coefficients.set_xscale("log")
    else:
        coefficients.set_xscale("symlog", linthresh=min(penalties[penalties > 0], default=1.0))
    return figure
