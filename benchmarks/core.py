"""Batches, rows and start-up, beside polars-ds, oneDAL, river and statsmodels."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import pyarrow as pa
from river import linear_model
from sklearnex.linear_model import IncrementalLinearRegression
from timing import Comparison, best_times, compare, report

from streamols import OLS


def problem(rows, width):
    rng = np.random.default_rng(width)
    X = rng.normal(size=(rows, width)) + rng.normal(size=width)
    return X, X @ rng.normal(size=width) + rng.normal(size=rows)


def named(X):
    return {f"x{j}": np.ascontiguousarray(X[:, j]) for j in range(X.shape[1])}


def fitted(X, y, w=None, **settings):
    model = OLS(**settings)
    model.learn_many(X, y, w)
    return model.weights


def batch_peers(X, y):
    """Each peer on the layout that it likes best."""
    frame, names = pl.DataFrame(named(X) | {"y": y}), list(named(X))
    return {
        "polars-ds": lambda: frame.select(pds.lin_reg(*names, target="y", add_bias=True)),
        "oneDAL": lambda: IncrementalLinearRegression(copy_X=False).partial_fit(X, y).coef_,
    }


def batch(rows, width, target):
    X, y = problem(rows, width)
    columns = named(X)
    layouts = {
        "polars": pl.DataFrame(columns),
        "column-major numpy": np.asfortranarray(X),
        "row-major numpy": X,
        "pandas": pd.DataFrame(columns),
        "Arrow": pa.table(columns),
    }
    peers = batch_peers(X, y)
    times = best_times(
        {name: lambda table=table: fitted(table, y) for name, table in layouts.items()} | peers
    )
    peer, best, worst = min(peers, key=times.get), min(layouts, key=times.get), max(layouts, key=times.get)
    work = f"`learn_many`, {rows:,} × {width}"
    yield Comparison(f"{work}, polars", times["polars"] / rows, peer, times[peer] / rows, target)
    yield Comparison(
        f"{work}, slowest layout ({worst})", times[worst] / rows, f"ours, {best}", times[best] / rows, 1 / 1.5
    )


def everyday(rows, width=3):
    """A fresh model, one batch and a read, at sizes where the cost of a call counts."""
    X, y = problem(rows, width)
    frame, series = pl.DataFrame(named(X)), pl.Series("y", y)
    peers = {"polars-ds": batch_peers(X, y)["polars-ds"]}
    work = f"a new model, `learn_many` and `weights`, {rows:,} × {width}, polars"
    return compare(work, lambda: fitted(frame, series), peers, 1, 2, "fit")


def learning(make, rows):
    def work():
        model = make()
        for x, y in rows:
            model.learn_one(x, y)
        return model.predict_one(x)

    return work


def predicting_then_learning(make, rows):
    def work():
        model = make()
        for x, y in rows:
            model.predict_one(x)
            model.learn_one(x, y)

    return work


def dict_rows(count, width):
    X, y = problem(count, width)
    return list(zip(pl.DataFrame(named(X / 10)).to_dicts(), y.tolist(), strict=True))


def by_row(width):
    rows, sgd, bayes = (
        dict_rows(5000, width),
        linear_model.LinearRegression,
        linear_model.BayesianLinearRegression,
    )
    yield compare(
        f"`learn_one`, {width} features",
        learning(OLS, rows),
        {"river SGD": learning(sgd, rows)},
        len(rows),
        3,
    )
    for name, peer, target in (("river SGD", sgd, 1.5), ("river Bayesian", bayes, 4)):
        ours, theirs = predicting_then_learning(OLS, rows), predicting_then_learning(peer, rows)
        yield compare(f"predict then learn, {width} features", ours, {name: theirs}, len(rows), target)


def small_frames(rows, width, kind):
    X, y = problem(rows, width)
    frame, series = kind.DataFrame(named(X)), kind.Series(y)

    def work(make):
        model = make()
        for _ in range(50):
            model.learn_many(frame, series)
        return model.predict_one({"x0": 1.0})

    peers = {"river Bayesian": lambda: work(linear_model.BayesianLinearRegression)}
    return compare(
        f"`learn_many`, {rows:,} × {width}, {kind.__name__}", lambda: work(OLS), peers, 50, 2, "call"
    )


def start_up():
    def process(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    ours = "from streamols import OLS; m = OLS(); m.learn_many([[0], [1], [2]], [1, 3, 2]); m.weights"
    peers = {"`import statsmodels.api`": process("import statsmodels.api")}
    return compare("import and first fit", process(ours), peers, target=1, unit="process")


def batches():
    for rows, width, target in (
        (8_000_000, 1, 2),
        (4_000_000, 3, 2),
        (2_000_000, 10, 2),
        (400_000, 50, 1.5),
        (100_000, 200, 1),
    ):
        yield from batch(rows, width, target)


def rows():
    for width in (1, 10, 50):
        yield from by_row(width)


def frames():
    yield from map(everyday, (300, 3000, 30_000, 200_000))
    for kind in (pd, pl):
        for rows, width in ((10, 1), (10, 10), (1000, 10), (1000, 50)):
            yield small_frames(rows, width, kind)


def run():
    yield from batches()
    yield from rows()
    yield from frames()
    yield start_up()


if __name__ == "__main__":
    report(run())
