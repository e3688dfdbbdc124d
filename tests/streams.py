"""Every kind of model, some rows for them, and what each should make of those, worked out row by row in numpy."""

import datetime as dt
from dataclasses import dataclass

import numpy as np
import pandas as pd

from streamols import OLS, DecayingOLS, Grouped, RollingOLS

KINDS = {
    "plain": (OLS, {}),
    "fourth": (OLS, {"fourth_moments": True}),
    "window": (RollingOLS, {"window": 17}),
    "timed-window": (RollingOLS, {"window": "90s", "time": "ts"}),
    "decay": (DecayingOLS, {"half_life": 9.5}),
    "timed-decay": (DecayingOLS, {"half_life": "40s", "time": "ts"}),
    "fading-window": (RollingOLS, {"window": 17, "half_life": 6}),
    "timed-fading-window": (RollingOLS, {"window": "90s", "half_life": "30s", "time": "ts"}),
}
DESIGNS = {
    "open": {},
    "declared": {"features": ["a", "b"], "fit_intercept": False, "weighting": "frequency"},
    "formula": {"terms": "a + I(b**2)"},
    "ridge": {"l2": 0.7, "prior": {"a": 2.0}, "min_periods": 4},
}


def model_of(kind, design="open", keyed=False, **more):
    make, settings = KINDS[kind]
    model = make(missing="drop", **settings | DESIGNS[design] | more)
    return Grouped(model, "key") if keyed else model


def stream(length=150, keys=3, seed=0, jitter=0.0, gaps=0.05):
    """Columns key, a, b, ts, y and w, with some cells missing and some weights 0."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, length))
    ts = np.round(np.cumsum(rng.integers(0, 4, length)) - jitter * rng.random(length), 1)
    rows = pd.DataFrame({"key": rng.integers(0, keys, length), "a": a, "b": b, "ts": ts + 1.7e9})
    rows["y"], rows["w"] = 1 + rows.key * a - b + rng.normal(size=length), rng.integers(1, 5, length) / 1.0
    for column, value in (("a", np.nan), ("y", np.nan), ("w", 0.0)):
        rows.loc[rng.random(length) < gaps, column] = value
    return rows


def inputs(model, rows):
    """X, y and w."""
    columns = ["key"] * isinstance(model, Grouped) + ["a", "b"] + ["ts"] * model.timed
    return rows[columns], rows.y, rows.w


def by_row(model, rows):
    X, y, w = inputs(model, rows)
    for x, target, weight in zip(X.to_dict("records"), y, w, strict=True):
        model.learn_one(x, target, weight)
    return model


def _length(span):
    return span.total_seconds() if isinstance(span, dt.timedelta) else span


@dataclass
class Fit:
    nobs: float
    params: np.ndarray  # NaN while the model is cold or has too few rows
    bse: np.ndarray
    sigma2: float
    mean: float
    design: callable

    def predict(self, rows):
        return self.design(rows) @ self.params


def expected_fit(model, rows):
    """The fit of one key's rows by a model of these settings."""
    model = getattr(model, "model", model)
    window, half_life = (_length(getattr(model, name, None)) for name in ("window", "half_life"))
    rows = rows[rows[["a", "y"]].notna().all(axis=1) & (rows.w > 0)]
    ticks = (
        np.round((rows.ts.to_numpy() - 1.7e9) * 10) if model.spec.counts_time else np.arange(len(rows)) * 10.0
    )
    ages = (ticks.max(initial=-np.inf) - ticks) / 10
    rows, ages = (rows[ages < window], ages[ages < window]) if window else (rows, ages)
    decays = 0.5 ** (ages / half_life) if half_life else np.ones(len(rows))

    def design(rows):
        return np.column_stack(
            [*[np.ones(len(rows))] * model.fit_intercept, rows.a, rows.b ** (2 if model.terms else 1)]
        )

    X, y, w = design(rows), rows.y.to_numpy(), rows.w.to_numpy() * decays
    nobs, unknown = (w if model.weighting == "frequency" else decays).sum(), np.full(X.shape[1], np.nan)
    mean = y @ w / w.sum() if len(y) else 0.0
    if len(y) < max(model.min_periods, X.shape[1]):
        return Fit(nobs, unknown, unknown, np.nan, mean, design)
    penalty, prior = np.diag([0, model.l2, model.l2][-X.shape[1] :]), np.array([0, 2.0, 0])[-X.shape[1] :]
    bread = np.linalg.inv(X.T * w @ X + penalty)
    params, meat = bread @ (X.T * w @ y + penalty @ prior), X.T * (w * decays) @ X
    df = nobs - (np.trace(bread @ meat) if half_life else X.shape[1])
    sigma2 = w @ (y - X @ params) ** 2 / df if df > 1e-6 else np.nan
    return Fit(nobs, params, np.sqrt(sigma2 * np.diag(bread @ meat @ bread)), sigma2, mean, design)
