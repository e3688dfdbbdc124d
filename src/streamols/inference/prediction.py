"""Predictions with their intervals and leverage."""

import math
from typing import NamedTuple

import numpy as np

from ..core.solve import Solution
from ..data.batch import Batch
from ..data.blocks import LIMIT
from ..data.tables import Table, target_source
from ..data.values import Data, Name, Row, checked_weight
from ..effects.absorbed import absorbed_in
from ..errors import StreamolsError
from ..store.schema import Names, Schema
from ..threads import Ranges, share_rows
from .distributions import ratio, t_critical
from .regression import Regression

Figure = float | np.ndarray  # of one row, or of each


class Prediction(NamedTuple):
    """`mean_ci` bounds the mean of y at a row, and `obs_ci` one new observation there."""

    mean: float
    mean_se: float
    mean_ci_lower: float
    mean_ci_upper: float
    obs_ci_lower: float
    obs_ci_upper: float
    leverage: float


def _known(regression: Regression) -> frozenset[Name]:
    """The columns that a row to predict for may have."""
    design = regression.schema.design
    if not (design.direct or regression.is_whole):
        for name in regression.labels.keys() - design.fitted(tuple(regression.known)).keys():
            raise StreamolsError(f"this fit cannot predict: the formula does not make {name!r}")
    return regression.known


def _known_without_effects(regression: Regression) -> frozenset[Name]:
    if regression.absorbed:
        raise StreamolsError(
            "a fit with absorbed effects has no intervals for its predictions, since the effects have no standard "
            "errors; write an effect of few levels as C(...)"
        )
    return _known(regression)


def predict_row(solution: Solution, schema: Schema, known: frozenset[Name], x: Row) -> float:
    values, absorbed = schema.query(x, known), absorbed_in(solution.state)
    if absorbed:
        levels = absorbed.locate_one(x, schema.spec.drop)
        if values is not None:
            return absorbed.predict(solution, solution.row_batch(values), levels).item()
    return math.nan if values is None else solution.predict_row(values)


def predict_batch(solution: Solution, batch: Batch, table: Table, drop: bool) -> np.ndarray:
    """For a batch of features, which was made from a table that has any effects' keys."""
    if absorbed := absorbed_in(solution.state):
        return absorbed.predict(solution, batch, absorbed.locate(table, drop))
    return solution.predict(batch)


def predict_table(fit: Solution, schema: Schema, known: Names, table: Table, keys: Names = ()) -> np.ndarray:
    batch = schema.query_batch(table, known, fit.state.names, keys)
    return predict_batch(fit, batch, table, schema.spec.drop)


def _off_the_data(solution: Solution, batch: Batch, rows: range, leverage: np.ndarray) -> np.ndarray:
    """Which rows break a relation that made a column aliased. No learned row bears on their mean."""
    state, precision = solution.state, solution.method.precision
    relations = solution.residual_map[np.flatnonzero(~solution.kept[1:]) + 1].rounded()[:, :-1]
    gaps = batch.features(state.names, rows.start, rows.stop) @ relations[:, 1:].T + relations[:, 0]
    # The relation holds to within the noise in its columns, and less well far from the learned rows.
    norms = np.sqrt(np.append(state.weight, state.squares(centred=False)[:-1]))
    noise = (precision.inputs + precision.state) * (np.abs(relations) @ norms)
    reach = math.sqrt(max(state.count, 1.0) / state.weight) + np.sqrt(leverage)
    return (np.abs(gaps) > noise * reach[:, None]).any(axis=1)


def _spread(regression: Regression, batch: Batch, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """The standard error of the mean at each row, and the leverage of a row of weight 1 there."""
    solution = regression.solution
    whitened = solution.whiten_rows(batch.names, batch.piece(rows.start, rows.stop))
    leverage = np.einsum("ij,ij->j", whitened, whitened)
    errors = regression.uncertainty.standard_errors(whitened, leverage)
    if solution.method.l2:  # the posterior variance adds the bias that the penalty's own prior expects
        errors = np.hypot(errors, regression.ridge_bias.standard_errors(whitened, leverage))
    if not solution.nobs or solution.lacks_rows:
        return errors, leverage * math.nan
    if not solution.kept[1:].all() and not regression.penalty.selects:
        unknowable = _off_the_data(solution, batch, rows, leverage)
        errors[unknowable] = leverage[unknowable] = math.inf
    return errors, leverage * math.nan if regression.instruments or regression.penalty.selects else leverage


def bounds_of(
    mean: Figure, error: Figure, leverage: Figure, critical: Figure, sigma2: Figure, w: Figure
) -> tuple[Figure, ...]:
    """The fields of a `Prediction`, from the mean's standard error and the critical value of t."""
    with np.errstate(invalid="ignore"):
        near, far = critical * error, critical * np.sqrt(error * error + ratio(sigma2, w))
        return mean, error, mean - near, mean + near, mean - far, mean + far, leverage * w


def predict_one(regression: Regression, x: Row) -> float:
    return predict_row(regression.solution, regression.schema, _known(regression), x)


def predict_many(regression: Regression, X: Data) -> Data:
    table, schema, keys = Table(X), regression.schema, regression.absorbed.keys if regression.absorbed else ()
    predictions = predict_table(regression.solution, schema, _known(regression), table, keys)
    return table.series_like(predictions, schema.spec.target)


def mean_and_spread(regression: Regression, x: Row) -> tuple[float, float, float]:
    """The prediction for one row, its standard error and the leverage."""
    if (values := regression.schema.query(x, _known_without_effects(regression))) is None:
        return math.nan, math.nan, math.nan
    row = regression.solution.row_batch(values)
    error, leverage = _spread(regression, row, range(1))
    return regression.solution.predict(row).item(), error.item(), leverage.item()


def interval_one(regression: Regression, x: Row, alpha: float, w: float) -> Prediction:
    figures = *mean_and_spread(regression, x), t_critical(alpha, regression.uncertainty.df or math.nan)
    return Prediction(*map(float, bounds_of(*figures, regression.solution.sigma2, checked_weight(w))))


def weights_of(w: Data, table: Table) -> np.ndarray:
    if np.ndim(w) == 0:
        return np.broadcast_to(checked_weight(w), table.length)
    weights = target_source(w, "w", table)(0, table.length).astype(np.float64)
    for row in np.flatnonzero((weights < 0) | (weights > LIMIT))[:1].tolist():
        checked_weight(weights[row], row)
    return weights


def interval_many(regression: Regression, X: Data, alpha: float, w: Data) -> Data:
    table, known = Table(X), _known_without_effects(regression)
    batch = regression.schema.query_batch(table, known, regression.solution.state.names)
    weights, critical = weights_of(w, table), t_critical(alpha, regression.uncertainty.df or math.nan)
    means, size = regression.solution.predict(batch), regression.solution.state.size
    columns, sigma2 = np.empty((len(Prediction._fields), table.length)), regression.solution.sigma2

    def fill(ranges: Ranges) -> None:
        for start, stop in ranges:
            mean, (error, leverage) = means[start:stop], _spread(regression, batch, range(start, stop))
            error[np.isnan(mean)] = leverage[np.isnan(mean)] = np.nan
            figures = bounds_of(mean, error, leverage, critical, sigma2, weights[start:stop])
            for column, values in zip(columns, figures, strict=True):
                column[start:stop] = values

    share_rows(fill, table.length, max(1024, 2**18 // (size + 8)), 5 + size**2 / 8)
    return table.like(dict(zip(Prediction._fields, columns, strict=True)))
