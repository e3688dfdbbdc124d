"""Paths, windows and decay, beside screamer, polars-ols, polars-online and river."""

import datetime as dt
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import polars as pl
import polars_ols
import polars_online
import screamer
from core import dict_rows, named, predicting_then_learning, problem
from river.linear_model import BayesianLinearRegression
from timing import Comparison, compare, report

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


FIRST_CALL = """
import time, numpy as np, screamer, streamols
y, *columns = np.random.default_rng(0).normal(size=({width} + 1, {rows}))
for rows in (2000, {rows}):  # the first only loads the code
    y_part, parts, start = y[:rows], [column[:rows] for column in columns], time.perf_counter()
    {call}
print(time.perf_counter() - start)
"""


def first_path(rows, width):
    """A rolling path in a fresh process, whose memory all comes from the system; and the peak of that memory."""
    calls = (
        "streamols.RollingOLS(252).learn_path(dict(enumerate(parts)), y_part)",
        f"screamer.RollingMultiRegression(252, {width})(y_part, *parts)",
    )
    programs = [FIRST_CALL.format(rows=rows, width=width, call=call) for call in calls]
    times = [
        [float(subprocess.check_output([sys.executable, "-c", each])) for each in programs] for _ in range(3)
    ]
    (ours, theirs), work = (
        (np.min(times, axis=0) / rows).tolist(),
        f"`learn_path`, {rows:,} × {width}, window 252",
    )
    yield Comparison(f"{work}, in a fresh process", ours, "screamer", theirs, 3)
    X, y = problem(rows, width)
    RollingOLS(252).learn_path(X, y)  # loads the code
    tracemalloc.start()
    fits = RollingOLS(252).learn_path(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    output = fits.params.nbytes + fits.sigma2.nbytes + fits.prediction.nbytes
    yield Comparison(f"{work}, peak memory", peak, "its output", output, 1 / 1.25, "bytes")


def paths():
    for width in (1, 2, 5, 10):
        yield from path(500_000, width)
    for width in (1, 2):
        yield from first_path(500_000, width)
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
