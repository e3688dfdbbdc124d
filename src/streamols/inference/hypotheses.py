"""Linear restrictions as users write them, and their tests and intervals from the fit's covariance; and F tests."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.algebra import ExactMatrix
from ..core.solve import Method, Solution
from ..core.state import State
from ..core.variance import error_variance
from ..covariance.kinds import Allowance
from ..data.tables import term_frame
from ..data.values import Data, Name
from ..errors import StreamolsError
from .distributions import FTest, TTest, ratio, t_critical, t_pvalue
from .regression import Regression, unknown_name

Restriction = str | Mapping[Name, float]
Restrictions = Restriction | Sequence[Restriction] | ArrayLike
Terms = Mapping[Name, Sequence[Name]]  # the estimated coefficients of each


def _linear_form(node: ast.expr, names: Sequence[Name]) -> np.ndarray:
    """An expression's weight on each coefficient, then its constant. Nothing is executed."""
    match node:
        case ast.Constant(value=int() | float() as value):
            return np.append(np.zeros(len(names)), float(value))
        case ast.Set(elts=[ast.Constant(value=int() as place)]):
            return np.eye(1, len(names) + 1, place)[0]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _linear_form(operand, names) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=operator, right=right):
            a, b = _linear_form(left, names), _linear_form(right, names)
            if isinstance(operator, ast.Add | ast.Sub):
                return a + b if isinstance(operator, ast.Add) else a - b
            if isinstance(operator, ast.Mult) and not (a[:-1].any() and b[:-1].any()):
                return a * b[-1] if a[:-1].any() else a[-1] * b
            if isinstance(operator, ast.Div) and b[-1] and not b[:-1].any():
                return a / b[-1]
        case ast.Name() | ast.Call() | ast.Subscript():
            written = re.sub(r"\{(\d+)\}", lambda place: str(names[int(place[1])]), ast.unparse(node))
            raise unknown_name(written, names)
    raise SyntaxError


def _pattern(name: str) -> str:
    """A name as it may be typed: in backticks, or with any spacing around the symbols of a call, as in I(x**2)."""
    pieces = re.findall(r"[\w.]+(?: +[\w.]+)*|\S", name)
    loose = r"\s*".join(map(re.escape, pieces)) if "(" in name else "(?!)"
    return f"`{re.escape(name)}`|{re.escape(name)}|{loose}"


def _equations(text: str, names: Sequence[Name], terms: Terms) -> list[np.ndarray]:
    """Forms that are 0 if the equations hold. Names may hold any character, so each becomes {its place}."""
    places = {name: place for place, name in enumerate(names)}
    meanings = {**terms, **{name: [name] for name in names}}
    squeezed = "".join(text.split())
    sizes = {word: len(bare) for word in meanings if (bare := "".join(str(word).split())) in squeezed}
    words = [word for word, size in sizes.items() if size and isinstance(word, str)]
    # The longest name goes first, and of two that differ only in their spaces the one that the text has exactly.
    words.sort(key=lambda word: (sizes[word], word in text), reverse=True)
    choices = "|".join(f"({_pattern(word)})" for word in words) or "(?!)"

    def mark(found: re.Match[str]) -> str:
        if not found.lastindex:
            return "?"
        word = words[found.lastindex - 1]
        if re.fullmatch(r"-?[\d.]+", word):
            raise StreamolsError(f"{word} may be a number or a name; pass {{name: weight}} instead")
        marks = [f"{{{places[name]}}}" for name in meanings[word]]
        if not marks:
            raise StreamolsError(f"{word} has no estimated coefficient to test")
        before, after = text[: found.start()].rstrip()[-1:], text[found.end() :].lstrip()[:1]
        if len(marks) > 1 and not (before in ",=" and after in ",="):
            advice = f"it must stand alone, as in '{word} = 0'"
            raise StreamolsError(f"{word} has {len(marks)} coefficients, so {advice}")
        return "=".join(marks + ["0"] * (len(marks) > 1 and "=" not in before + after))

    marked = re.sub(rf"(?<![\w.])(?:{choices})(?![\w.\[])|[{{}}]", mark, text)
    forms: list[np.ndarray] = []
    try:
        for equation in marked.split(","):
            sides = re.split("==?", equation)
            parsed = [_linear_form(ast.parse(side.strip(), mode="eval").body, names) for side in sides]
            # In a chain such as a = b = 0, each side equals the next.
            forms += [left - right for left, right in pairwise(parsed)] or parsed
    except (SyntaxError, RecursionError, OverflowError) as error:
        example = "such as 'a = 0, b = 2 * c', in the names of result.params"
        raise StreamolsError(f"{text!r} is not a list of linear equations {example}") from error
    return forms


def _forms(given: Restrictions, names: Sequence[Name], terms: Terms) -> list[np.ndarray]:
    """Each restriction as its weight on every coefficient and then a constant, which add up to 0 if it holds."""
    if isinstance(given, str):
        return _equations(given, names, terms)
    if isinstance(given, Mapping):
        weights = dict.fromkeys(names, 0.0)
        for name, weight in given.items():
            if name not in weights and len(terms.get(name, ())) != 1:
                raise unknown_name(name, names)
            weights[name if name in weights else terms[name][0]] = weight
        given = list(weights.values())
    elif isinstance(given, list | tuple) and any(isinstance(item, str | Mapping) for item in given):
        return [form for item in given for form in _forms(item, names, terms)]
    try:
        rows = np.atleast_2d(np.asarray(given, float))
    except (TypeError, ValueError) as error:
        raise StreamolsError(f"a restriction's weights must be numbers ({error})") from error
    if rows.ndim != 2 or rows.shape[1] != len(names) or not len(rows):
        raise StreamolsError(f"a restriction needs {len(names)} weights, but the shape is {rows.shape}")
    return [np.append(row, 0.0) for row in rows]


class Ratio(NamedTuple):
    """`sd` is the delta method's. The interval is Fieller's, and is infinite if the denominator may be 0."""

    estimate: float
    sd: float
    ci_lower: float
    ci_upper: float


def combinations(solution: Solution, rows: ExactMatrix) -> tuple[ExactMatrix, ExactMatrix]:
    """For a matrix A: its rows whitened, and the estimates Aβ."""
    return rows @ solution.exact_root.T, rows @ -solution.residual_map[-1:, :-1].T


def restricted(
    regression: Regression, given: Restrictions, values: ArrayLike
) -> tuple[ExactMatrix, ExactMatrix, ExactMatrix, float]:
    """For Aβ = q: the whitened rows of A, the estimates Aβ, q, and the degrees of freedom of a test."""
    regression.require("a test", instruments=True)
    regression.require_rows("a test")
    solution, aliased = regression.solution, set(regression.aliased)
    terms = {term: [n for n in cols.values() if n not in aliased] for term, cols in regression.terms.items()}
    forms = np.array(_forms(given, regression.names, terms))
    if np.shape(values) not in ((), (len(forms),)):
        raise StreamolsError(f"there are {len(forms)} restrictions, but {np.size(values)} values")
    weights = np.pad(forms[:, :-1], [(0, 0), (regression.first, 0)])
    values = np.asarray(values, float) - forms[:, -1]
    if not (np.isfinite(weights).all() and np.isfinite(values).all()):
        raise StreamolsError("a restriction's weights and value must be finite")
    if not weights.any(axis=1).all():
        advice = "for numbered columns, pass {column: weight}"
        raise StreamolsError(f"a restriction names no coefficient; {advice}")
    for place in np.flatnonzero(weights.any(axis=0) & ~solution.kept):
        raise StreamolsError(f"{solution.labels[place]!r} is aliased, so it has no coefficient to test")
    df = regression.uncertainty.df_of(np.flatnonzero(weights.any(axis=0)))
    whitened, estimates = combinations(solution, ExactMatrix.of(weights))
    if regression.uncertainty.was_negative(whitened.rounded().T).any():
        df = math.nan
    return whitened, estimates, ExactMatrix.of(values[:, None]), df


def t_test(regression: Regression, restriction: Restrictions, value: float, alpha: float) -> TTest:
    whitened, effect, values, df = restricted(regression, restriction, value)
    if len(values) != 1:
        raise StreamolsError(f"t_test takes one restriction, not {len(values)}; f_test takes several")
    sd, df = regression.uncertainty.standard_errors(whitened.rounded().T).item(), df or math.nan
    t = float(ratio((effect - values).rounded().item(), sd))
    estimate, margin = effect.rounded().item(), float(t_critical(alpha, df)) * sd
    return TTest(estimate, sd, t, float(t_pvalue(t, df)), df, estimate - margin, estimate + margin)


def f_test(regression: Regression, restrictions: Restrictions, values: ArrayLike = 0.0) -> FTest:
    whitened, effects, wanted, df = restricted(regression, restrictions, values)
    # Orthonormal restrictions first: those on an intercept and on a timestamp are all but parallel.
    padded = ExactMatrix.stacked(whitened, ExactMatrix.of(np.zeros((1, whitened.shape[1]))))
    overlap = Solution(State.of_comoments(padded @ padded.T), Method(intercept=False))
    if overlap.rank < len(wanted):
        raise StreamolsError("the restrictions repeat or contradict one another")
    root, uncertainty = overlap.exact_root[1:, 1:], regression.uncertainty
    gaps, covariance = root @ (effects - wanted), uncertainty.covariance((root @ whitened).rounded().T)
    if np.isnan(uncertainty.standard_errors(whitened.rounded().T)).any():
        return FTest.of(math.nan, len(wanted), df)
    return FTest.wald(gaps.rounded()[:, 0], covariance, df, uncertainty.floor)


def joint_test(regression: Regression, labels: Iterable[Name]) -> FTest:
    """Test that these coefficients are 0, leaving out those that are aliased."""
    aliased = set(regression.aliased)
    rows = [{label: 1.0} for label in labels if label not in aliased]
    return f_test(regression, rows) if rows else FTest.of(math.nan, 0, regression.uncertainty.df)


def overall_test(regression: Regression) -> FTest:
    """The F test that every slope is 0."""
    solution, uncertainty = regression.centred.solution, regression.centred.uncertainty
    slopes = np.flatnonzero(solution.kept[1:]) + 1
    effects = solution.whitened_target[slopes]
    if regression.is_penalised or uncertainty.is_blind_to(solution.root)[slopes].any():
        return FTest(math.nan, math.nan, len(slopes), uncertainty.df)
    if isinstance(uncertainty.meat, float):
        return FTest.of_squares(effects @ effects, len(slopes), solution.sigma2, uncertainty.df)
    meat, df = uncertainty.meat[np.ix_(slopes, slopes)], uncertainty.df_of(slopes)
    return FTest.wald(effects, meat, df, uncertainty.floor)


def anova(regression: Regression, library: str) -> Data:
    regression.require("the analysis of variance", Allowance.NONE)
    solution = regression.solution
    places = dict(zip(solution.state.names, range(1, solution.state.size), strict=False))
    rows: dict[Name, tuple[float, ...]] = {}
    for term, columns in regression.terms.items():
        if kept := [places[name] for name in columns if solution.kept[places[name]]]:
            squares = (solution.whitened_target[kept] ** 2).sum()
            test = FTest.of_squares(squares, len(kept), solution.sigma2, solution.df_resid)
            rows[term] = len(kept), squares, squares / len(kept), test.fvalue, test.pvalue
    residual = solution.df_resid, solution.rss, solution.sigma2, math.nan, math.nan
    headings, table = ("df", "sum_sq", "mean_sq", "F", "PR(>F)"), zip(*rows.values(), residual, strict=True)
    return term_frame([*rows, "Residual"], dict(zip(headings, table, strict=True)), library)


def ratio_of(regression: Regression, top: Restrictions, bottom: Restrictions, alpha: float) -> Ratio:
    sides = [restricted(regression, side, 0.0) for side in (top, bottom)]
    if any(len(values) != 1 for _, _, values, _ in sides):
        raise StreamolsError("a ratio takes one combination of coefficients above the line, and one below")
    above, below = ((effect - values).rounded().item() for _, effect, values, _ in sides)
    if not below:
        return Ratio(math.nan, math.nan, -math.inf, math.inf)
    # With r the estimate, the interval is the r + d for which (above − r·below) − d·below is not significant.
    estimate, critical = above / below, t_critical(alpha, np.min([df or math.nan for *_, df in sides]))
    mixing = ExactMatrix.of([[1.0, -estimate], [0.0, 1.0]])
    whitened = (mixing @ ExactMatrix.stacked(sides[0][0], sides[1][0])).rounded().T / below
    sd = regression.uncertainty.standard_errors(whitened).item(0)
    shared, relative = critical**2 * regression.uncertainty.covariance(whitened)[1]
    if relative >= 1:
        return Ratio(estimate, sd, -math.inf, math.inf)
    reach = math.sqrt(shared**2 + (1 - relative) * (critical * sd) ** 2)
    lower, upper = (float(estimate + (side - shared) / (1 - relative)) for side in (-reach, reach))
    return Ratio(estimate, sd, lower, upper)


def _rss_excess(larger: Solution, *smaller: Solution) -> float:
    """One residual sum of squares less some others, subtracted before rounding."""
    return math.fsum([*larger.exact_rss, *(-part for solution in smaller for part in solution.exact_rss)])


def _are_of_the_same_rows(large: Regression, small: Regression) -> bool:
    """Whether the counts agree, and so do the mean and the spread of the target and of each shared feature."""
    theirs, figures = set(large.names), []
    shared = [label for label in small.labels.values() if label in theirs]
    for regression in (large, small):
        solution = regression.solution
        state = solution.state.plain.select(tuple(regression.columns(shared)))
        spreads = np.sqrt(state.squares(centred=True))
        figures.append([solution.nobs, state.weight, *state.means, *spreads])
    noise = 1e-20 * np.sqrt(state.squares(centred=False) / (state.weight or 1.0))
    return bool(np.allclose(figures[0], figures[1], rtol=1e-12, atol=[0, 0, *noise, *noise]))


def compare_f_test(large: Regression, small: Regression) -> FTest:
    for regression in (large, small):
        regression.require("an F test between models")
        regression.require_rows("an F test between models")
    if large.solution.method.absorbed != small.solution.method.absorbed:
        raise StreamolsError("the two fits must absorb the same effects; to test one, write it as C(...)")
    if not _are_of_the_same_rows(large, small):
        raise StreamolsError("the two fits are not of the same rows, weights and target")
    larger = set(large.names)
    if extra := [name for name in small.names if name not in larger]:
        raise StreamolsError(f"the restricted fit is not nested in this one, which lacks {extra[0]!r}")
    ours, gained = large.solution, large.solution.rank - small.solution.rank
    if not large.covariance.allows or not gained:
        return FTest.of_squares(_rss_excess(small.solution, ours), gained, ours.sigma2, large.uncertainty.df)
    dropped = larger.difference(small.names)
    test = joint_test(large, [name for name in large.names if name in dropped])
    if test.df_num != gained:
        raise StreamolsError("the two fits alias different columns; leave the aliased ones out of both")
    return test


def chow_test(*fits: Regression) -> FTest:
    for fit in fits:
        # Rows of one cluster, or neighbours in time, could lie on both sides.
        fit.require("the Chow test", Allowance.DECAY | Allowance.HETEROSKEDASTICITY)
        fit.require_rows("the Chow test")
        if fit.absorbed:
            raise StreamolsError("the Chow test is not available for fits with absorbed effects")
    a, b = (fit.solution for fit in fits)
    total = a.learned.plain + b.learned.plain
    # The pooled rows may have more features or levels than either side, and another baseline.
    ours, theirs = (fit.schema.design.fitted(total.names) if fit.is_whole else fit.labels for fit in fits)
    if ours != theirs or a.method.intercept != b.method.intercept:
        raise StreamolsError(f"the Chow test needs one model, not {fits[0].names} and {fits[1].names}")
    pooled = Solution(total, a.method, ours)
    if any(fit.covariance.allows for fit in fits):
        return _wald_chow_test(pooled, fits)
    gain, df = _rss_excess(pooled, a, b), a.df_resid + b.df_resid
    return FTest.of_squares(gain, a.rank + b.rank - pooled.rank, error_variance(a.rss + b.rss, df), df)


def _wald_chow_test(pooled: Solution, fits: tuple[Regression, ...]) -> FTest:
    """From the gap between the coefficients and the sum of their covariances, on the pooled fit's orthonormal axes."""
    axes = pooled.loadings[:-1, :-1].T.scaled(np.sqrt(pooled.pivots))[pooled.kept]
    places = {label: place for place, label in enumerate(pooled.labels)}
    estimated = {label for label, place in places.items() if pooled.kept[place]}
    effects, covariance = [], np.zeros((len(axes),) * 2)
    for fit in fits:
        if set(fit.names).difference(fit.aliased) != estimated:
            problem = "with robust or decayed errors, both sides must estimate the same coefficients"
            raise StreamolsError(problem)
        rows = axes[:, [places.get(label, 0) for label in fit.solution.labels]]
        whitened, effect = combinations(fit.solution, rows)
        effects.append(effect)
        covariance += fit.uncertainty.covariance(whitened.rounded().T)
    df, floor = sum(fit.uncertainty.df for fit in fits), sum(fit.uncertainty.floor for fit in fits)
    return FTest.wald((effects[0] - effects[1]).rounded()[:, 0], covariance, df, floor)
