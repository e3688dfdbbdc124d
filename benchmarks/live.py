"""Paths, windows and decay, beside screamer, polars-ols, polars-online and river."""

import datetime as dt
from functools import partial

import numpy as np
import polars as pl
import polars_ols
import polars_online
import screamer
from core import dict_rows, named, predicting_then_learning, problem
from river.linear_model import BayesianLinearRegression
from timing import compare, report

from streamols import OLS, DecayingOLS, RollingOLS


def path(rows, width, window=252, targets=True):
    X, y = problem(rows, width)
    columns = named(X)
    frame, table, names = pl.DataFrame(columns), pl.DataFrame(columns | {"y": y}), list(columns)
    work = f"`learn_path`, {rows:,} × {width}"

    def ours(model):
        return lambda: model.clone().learn_path(frame, y)

    rolling = {"screamer": lambda: screamer.RollingMultiRegression(window, width)(y, *columns.values())}
    expanding = {"screamer": lambda: screamer.ExpandingMultiRegression(width)(y, *columns.values())}
    target = (3 if width <= 2 else 2) if targets else None
    yield compare(f"{work}, window {window:,}", ours(RollingOLS(window)), rolling, rows, target)
    if not targets:
        return
    yield compare(f"{work}, expanding", ours(OLS()), expanding, rows, 2)
    options = polars_ols.RollingKwargs(window_size=window)
    expression = polars_ols.compute_rolling_least_squares(
        "y", *names, add_intercept=True, mode="coefficients", rolling_kwargs=options
    )
    yield compare(
        f"{work}, window {window}",
        ours(RollingOLS(window)),
        {"polars-ols": lambda: table.select(expression)},
        rows,
        5,
    )
    spec = polars_online.spec.ewridge("fit", targets=["y"], features=names, half_life=100)
    yield compare(
        f"{work}, half-life 100",
        ours(DecayingOLS(100)),
        {"polars-online": lambda: table.online.fit_predict([spec])},
        rows,
        5,
    )


def paths():
    for width in (1, 2, 5, 10):
        yield from path(500_000, width)
    yield from path(500_000, 3, 50_000, targets=False)


def rows():
    for width in (1, 10, 50):
        rows = dict_rows(3000, width)
        peer = {"river Bayesian": predicting_then_learning(BayesianLinearRegression, rows)}
        for kind, length in ((RollingOLS, 252), (DecayingOLS, 100)):
            ours = predicting_then_learning(partial(kind, length), rows)
            yield compare(
                f"predict then learn, `{kind.__name__}`, {width} features", ours, peer, len(rows), 2
            )


def decay():
    for rows, width in ((4_000_000, 1), (1_000_000, 10), (200_000, 50)):
        X, y = problem(rows, width)
        frame, t = pl.DataFrame(named(X)), np.datetime64("2026-01-01", "ns") + np.arange(rows) * 10**9

        def learn(model, frame=frame, y=y, **times):
            model = model.clone()
            model.learn_many(frame, y, **times)
            return model.weights

        for kind, ours in (
            ("rows", partial(learn, DecayingOLS(rows / 20))),
            ("time", partial(learn, DecayingOLS(dt.timedelta(hours=6)), t=t)),
        ):
            yield compare(
                f"`learn_many`, decay in {kind}, {rows:,} × {width}",
                ours,
                {"our `OLS`": partial(learn, OLS())},
                rows,
                1 / 4,
            )


def run():
    yield from paths()
    yield from rows()
    yield from decay()


if __name__ == "__main__":
    report(run())
