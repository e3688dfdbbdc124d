"""Models that drop outliers, beside polars-online's Huber model and river's Bayesian one."""

from functools import partial
from itertools import cycle

import polars_online
from core import dict_rows, predicting_then_learning
from fleets import history
from river.linear_model import BayesianLinearRegression
from timing import compare, report

from streamols import OLS, DecayingOLS, Grouped, RollingOLS

MODELS = {
    "half-life 100": partial(DecayingOLS, 100, outliers="drop"),
    "window 252": partial(RollingOLS, 252, outliers="drop"),
}


def huber(names):
    return [polars_online.spec.huber("fit", targets=["y"], features=names, half_life=100, group="key")]


def backfill(keys, days, width):
    frame, names = history(keys, days, width)
    for label, make in MODELS.items():
        yield compare(
            f"screened path of {keys:,} keys × {days:,} rows × {width}, {label}",
            lambda make=make: Grouped(make(), "key").learn_path(frame.drop("y"), frame["y"], scores=True),
            {"polars-online Huber": lambda: frame.online.fit_predict(huber(names))},
            len(frame),
            3,
        )


def ticks(keys, width, days=300, count=130):
    frame, names = history(keys, 2 * days, width)
    past, coming = frame[: keys * days], list(frame[keys * days :].iter_slices(keys))
    bank, theirs = polars_online.ModelBank(huber(names)), cycle(coming)
    bank.fit_predict(past)
    for label, make in MODELS.items():
        fleet, ours = Grouped(make(), "key"), cycle([(tick.drop("y"), tick["y"]) for tick in coming])
        fleet.learn_many(past.drop("y"), past["y"])
        yield compare(
            f"{keys:,} keys × {width}, screened and scored, {label}",
            lambda fleet=fleet, ours=ours: [fleet.learn_path(*next(ours), scores=True) for _ in range(count)],
            {"polars-online Huber": lambda: [bank.fit_predict(next(theirs)) for _ in range(count)]},
            count,
            2,
            "tick",
        )


def single_rows(width):
    rows = dict_rows(10_000, width)
    for make in (partial(OLS, outliers="drop"), *MODELS.values()):
        yield compare(
            f"screened predict then learn, `{make.func.__name__}`, {width} features",
            predicting_then_learning(make, rows),
            {"river Bayesian": predicting_then_learning(BayesianLinearRegression, rows)},
            len(rows),
            2,
        )


def run():
    yield from backfill(3000, 500, 3)
    yield from ticks(3000, 3)
    yield from single_rows(3)


if __name__ == "__main__":
    report(run())
