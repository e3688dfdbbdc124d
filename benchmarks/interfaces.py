"""Every way in, at odd sizes, beside the best peer or a stated floor. The aim is to find cliffs."""

import datetime as dt
import pickle
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from core import batch_peers, dict_rows, fitted, learning, named, predicting_then_learning, problem
from river import linear_model
from sklearnex.linear_model import IncrementalLinearRegression
from timing import compare, report

import streamols
from streamols import OLS, DecayingOLS, Grouped, Moments, RollingOLS

SGD = linear_model.LinearRegression


def shapes():
    for rows, width in (
        (10, 2),
        (1000, 7),
        (100_000, 2),
        (100_000_000, 2),
        (3_000_000, 7),
        (1_000_000, 23),
        (100_000, 130),
        (20_000, 1000),
    ):
        X, y = problem(rows, width)
        work, target = (
            f"`learn_many`, {rows:,} × {width:,}, row-major",
            2 if rows <= 100_000 and width < 10 else None,
        )
        yield compare(work, partial(fitted, X, y), batch_peers(X, y), rows, target)


def kinds_of_batch(rows=1_000_000, width=7):
    X, y = problem(rows, width)
    columns, rng = named(X), np.random.default_rng(0)
    frame, holes, w = pl.DataFrame(columns), rng.random(rows) < 0.01, rng.random(rows)
    nulls = pa.table(columns | {"x0": pa.array(columns["x0"], mask=holes)})
    times = np.datetime64("2026-01-01", "ns") + np.arange(rows) * 10**9
    kinds = {
        "row-major float32": (X.astype(np.float32), None),
        "column-major float32": (np.asfortranarray(X, np.float32), None),
        "int64": ((X * 1000).astype(np.int64), None),
        "weights": (frame, w),
        "1% of rows dropped, numpy": (np.where(holes[:, None], np.nan, X), None),
        "1% nulls, polars": (pl.from_arrow(nulls), None),
        "1% nulls, Arrow": (nulls, None),
        "1% nulls, pandas nullable types": (nulls.to_pandas().astype("Float64"), None),
        "Arrow in 1,000 chunks": (pa.Table.from_batches(pa.table(columns).to_batches(rows // 1000)), None),
        "a datetime and a Boolean column, pandas": (pd.DataFrame(columns | {"x0": times, "x1": holes}), None),
        "a datetime and a Boolean column, polars": (pl.DataFrame(columns | {"x0": times, "x1": holes}), None),
    }
    peers = batch_peers(X, y)
    for name, (table, weights) in kinds.items():
        ours = partial(fitted, table, y, weights, missing="drop")
        yield compare(
            f"`learn_many`, {rows:,} × {width}, {name}",
            ours,
            {"polars-ds, plain float64": peers["polars-ds"]},
            rows,
            None if "datetime" in name else 2,
        )
    yield compare(
        f"`Moments`, {rows:,} × {width}",
        lambda: Moments().update_many(frame),
        {"`np.cov`": lambda: np.cov(X.T)},
        rows,
    )
    model = OLS()
    model.learn_many(frame, y)
    slopes = pd.Series(model.weights)
    pandas = pd.DataFrame(columns)
    yield compare(
        f"`predict_many`, {rows:,} × {width}, pandas",
        lambda: model.predict_many(pandas),
        {"`frame @ slopes`": lambda: pandas @ slopes},
        rows,
    )
    for name, kind, more in (
        ("rows", RollingOLS(10_000), {}),
        ("time", RollingOLS(dt.timedelta(hours=3)), {"t": times}),
    ):
        yield compare(
            f"`learn_many`, {rows:,} × {width}, window in {name}",
            lambda kind=kind, more=more: kind.clone().learn_many(frame, y, **more),
            {"polars-ds, no window": peers["polars-ds"]},
            rows,
        )


def kinds_of_row(count=4000):
    rng, rows = np.random.default_rng(0), dict_rows(count, 7)
    kinds = {
        "7 shuffled keys": [(dict(sorted(x.items(), key=lambda _: rng.random())), y) for x, y in rows],
        "7 numpy float64": [({k: np.float64(v) for k, v in x.items()}, np.float64(y)) for x, y in rows],
        "7 numpy float32": [({k: np.float32(v) for k, v in x.items()}, np.float32(y)) for x, y in rows],
        "sparse, one-hot of 23": [({"x": x["x0"], f"level{rng.integers(23)}": 1}, y) for x, y in rows],
        "sparse, one-hot of 130": [({"x": x["x0"], f"level{rng.integers(130)}": 1}, y) for x, y in rows],
        "130 features": dict_rows(count, 130),
    }
    for name, own in kinds.items():
        yield compare(f"`learn_one`, {name}", learning(OLS, own), {"river SGD": learning(SGD, own)}, count)
    for name in ("sparse, one-hot of 23", "130 features"):
        peer = {
            "river Bayesian": predicting_then_learning(linear_model.BayesianLinearRegression, kinds[name])
        }
        yield compare(f"predict then learn, {name}", predicting_then_learning(OLS, kinds[name]), peer, count)
    gappy = [(x | {"x0": None} if i % 10 == 0 else x, y) for i, (x, y) in enumerate(rows, 1)] + rows[:1]
    yield compare(
        "`learn_one`, 7 features, 10% dropped",
        learning(partial(OLS, missing="drop"), gappy),
        {"river SGD, no gaps": learning(SGD, rows)},
        count,
    )

    def reading(make):
        model = make()
        for x, y in rows:
            model.learn_one(x, y)
            model.weights  # noqa: B018

    yield compare(
        "learn then read `weights`, 7 features",
        partial(reading, OLS),
        {"river SGD": partial(reading, SGD)},
        count,
    )
    keyed = [(x | {"key": i % 100}, y) for i, (x, y) in enumerate(rows)]

    def by_hand():
        models = [linear_model.BayesianLinearRegression() for _ in range(100)]
        for i, (x, y) in enumerate(rows):
            models[i % 100].predict_one(x)
            models[i % 100].learn_one(x, y)

    ours = predicting_then_learning(lambda: Grouped(OLS(), "key"), keyed)
    yield compare(
        "predict then learn, 7 features, 100 groups", ours, {"river Bayesian for each": by_hand}, count
    )
    stamps = [dt.datetime(2026, 1, 1) + dt.timedelta(seconds=i) for i in range(count)]

    def timed(model):
        for (x, y), t in zip(rows, stamps, strict=True):
            model.predict_one(x)
            model.learn_one(x, y, t=t)

    peer = {"river Bayesian": predicting_then_learning(linear_model.BayesianLinearRegression, rows)}
    for kind in (RollingOLS, DecayingOLS):
        yield compare(
            f"predict then learn, 7 features, `{kind.__name__}` in time",
            lambda kind=kind: timed(kind(dt.timedelta(minutes=5))),
            peer,
            count,
        )


def long_windows(count=20_000):
    X, y = problem(1_000_000, 2)
    rows, models = dict_rows(count, 2), {}
    for window in (100, 1_000_000):
        models[window] = RollingOLS(window)
        models[window].learn_many(named(X), y)
    work = {window: predicting_then_learning(lambda m=model: m, rows) for window, model in models.items()}
    yield compare(
        "predict then learn, window of 1,000,000", work[1_000_000], {"ours, window of 100": work[100]}, count
    )


def states():
    for width in (7, 130, 1000):
        X, y = problem(2000, width)
        model, theirs = OLS(), IncrementalLinearRegression().partial_fit(X, y)
        model.learn_many(X, y)
        peer = {"pickle of oneDAL's": lambda theirs=theirs: pickle.loads(pickle.dumps(theirs))}
        yield compare(
            f"to and from bytes, {width:,} features",
            lambda m=model: streamols.from_bytes(m.to_bytes()),
            peer,
            unit="state",
        )
        square = np.ones((width + 2, 2, width + 2))
        yield compare(
            f"`+=`, {width:,} features",
            partial(model.__iadd__, model.clone(include_attributes=True)),
            {"floor: `a + b` in numpy": lambda s=square: s + s},
            unit="state",
        )
    with tempfile.TemporaryDirectory() as folder:
        groups, path = Grouped(OLS(), "key"), Path(folder, "state")
        groups.learn_many({"key": np.arange(1_000_000) % 100_000, "x": np.arange(1e6)}, np.ones(1_000_000))
        size = len(groups.to_bytes())
        yield compare(
            "save and load, 100,000 groups",
            lambda: (groups.save(path), streamols.load(path)),
            {
                "floor: write, flush and read the bytes": lambda: (
                    streamols.store.storage.write(path, bytes(size)),
                    path.read_bytes(),
                )
            },
            unit="state",
        )


def run():
    for part in (shapes, kinds_of_batch, kinds_of_row, long_windows, states):
        yield from part()


if __name__ == "__main__":
    report(run())
