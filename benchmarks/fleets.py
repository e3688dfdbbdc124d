"""A model for each of many keys, backfilled and live, beside polars-online, polars-ds and river."""

from functools import partial
from itertools import cycle

import numpy as np
import polars as pl
import polars_ds as pds
import polars_online
from core import dict_rows, named, predicting_then_learning, problem
from river.linear_model import BayesianLinearRegression
from timing import compare, report

from streamols import OLS, DecayingOLS, Grouped, RollingOLS


def history(keys, days, width):
    """In order of time, as a feed delivers it."""
    X, y = problem(keys * days, width)
    return pl.DataFrame(named(X) | {"key": np.tile(np.arange(keys), days), "y": y}), list(named(X))


def online_spec(names):
    return [polars_online.spec.ewridge("fit", targets=["y"], features=names, half_life=100, group="key")]


def backfill(keys, days, width, window=252):
    frame, names = history(keys, days, width)
    X, rolling = frame.drop("y"), pds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True)
    peers = {
        "polars-online": (lambda: frame.online.fit_predict(online_spec(names)), 4),
        "polars-ds": (lambda: frame.select(rolling.over("key")), 8),
    }
    for label, model in ((f"window {window}", RollingOLS(window)), ("half-life 100", DecayingOLS(100))):
        for peer, (work, target) in peers.items():
            yield compare(
                f"path of {keys:,} keys × {days:,} rows × {width}, {label}",
                lambda model=model: Grouped(model, "key").learn_path(X, frame["y"]),
                {peer: work},
                len(frame),
                target,
                rounds=5,  # each is one call, whose time depends much on how soon it gets fresh memory
            )


def ticks(keys, width, days=300):
    frame, names = history(keys, 2 * days, width)
    past, coming = frame[: keys * days], list(frame[keys * days :].iter_slices(keys))
    bank, theirs = polars_online.ModelBank(online_spec(names)), cycle(coming)
    bank.fit_predict(past)
    for label, model in (
        ("plain", OLS()),
        ("window 252", RollingOLS(252)),
        ("half-life 100", DecayingOLS(100)),
    ):
        fleet, ours = Grouped(model, "key"), cycle([(tick.drop("y"), tick["y"]) for tick in coming])
        fleet.learn_many(past.drop("y"), past["y"])

        def run_ticks(fleet=fleet, ours=ours):
            for _ in range(130):  # long enough for a window's sums to be made afresh
                X, y = next(ours)
                fleet.predict_many(X)
                fleet.learn_many(X, y)

        peer = {"polars-online": lambda: [bank.fit_predict(next(theirs)) for _ in range(130)]}
        yield compare(
            f"{keys:,} keys × {width}, predict then learn, {label}", run_ticks, peer, 130, 2, "tick"
        )


def reading(width):
    rows = dict_rows(3000, width)

    def learn_and_read(make, read):
        model = make()
        for x, y in rows:
            model.learn_one(x, y)
            read(model, x)

    for make in (OLS, partial(RollingOLS, 252), partial(DecayingOLS, 100)):
        name = f"`{type(make()).__name__}`, {width} features"
        yield compare(
            f"learn, read `weights` and `sigma2`, {name}",
            partial(learn_and_read, make, lambda model, x: (model.weights, model.sigma2)),
            {"river Bayesian": predicting_then_learning(BayesianLinearRegression, rows)},
            len(rows),
            2,
        )
        yield compare(
            f"learn and `predict_dist_one`, {name}",
            partial(learn_and_read, make, lambda model, x: model.predict_dist_one(x)),
            {
                "river Bayesian": partial(
                    learn_and_read, BayesianLinearRegression, lambda model, x: model.predict_dist_one(x)
                )
            },
            len(rows),
            2,
        )


def awkward_paths(rows=20_000, width=3):
    X, y = problem(rows + 10_000, width)
    frame = pl.DataFrame(named(X))
    dicts, t = frame.to_dicts(), 1.7e9 + np.arange(len(y)) / 10 + np.random.default_rng(0).random(len(y))

    def singly(window, times):
        """All that a path gives: the prediction before each row, and the fit after it."""
        model = RollingOLS(window)
        for x, target, when in zip(dicts, y.tolist(), times, strict=False):
            model.predict_one(x)
            model.learn_one(x, target, t=when)
            _ = model.weights, model.sigma2

    def in_hundreds():
        model = RollingOLS(10_000)
        for part, targets in parts:
            model.learn_path(part, targets)

    parts = [(frame[at : at + 100], y[at : at + 100]) for at in range(0, len(y), 100)]
    for work, ours, loop in (
        (
            "path at 10 Hz with a second of jitter",
            lambda: RollingOLS("5m").learn_path(frame, y, t=t),
            partial(singly, "5m", t.tolist()),
        ),
        ("paths of 100 rows on a window of 10,000", in_hundreds, partial(singly, 10_000, [None] * len(y))),
    ):
        yield compare(work, ours, {"our single rows": loop}, len(y), 5)


def odd_times(keys, days, width):
    """The cost of judging times, against the same rows with regular ones."""
    frame, names = history(keys, days, width)
    rng, regular = np.random.default_rng(0), 60.0 * np.repeat(np.arange(days), keys)

    def learn(times):
        Grouped(DecayingOLS("20m", names), "key").learn_many(frame, frame["y"], t=1.7e9 + times)

    for label, times in {
        "shuffled times": rng.permutation(regular),
        "a gap before every row": 100 * regular,
        "one stray time in 1,000": regular + 3e8 * (rng.random(len(frame)) < 1e-3),
    }.items():
        peer = {"our regular times": partial(learn, regular)}
        yield compare(f"{keys:,} keys × {days} rows, {label}", partial(learn, times), peer, len(frame), 0.9)


def run():
    yield from backfill(3000, 500, 3)
    yield from backfill(40_000, 60, 2, window=20)
    yield from ticks(3000, 3)
    yield from reading(7)
    yield from awkward_paths()
    yield from odd_times(2000, 500, 3)


if __name__ == "__main__":
    report(run())
