"""Each kind of state at ten times its usual size under a cap on memory, and the refusal of one that is far past it.

Each trial runs in a process of its own, whose address space is capped. Linux only.
"""

import resource
import subprocess
import sys
import time

import numpy as np
import polars as pl
from effects import FEATURES, panel, peak_memory

from streamols import (
    OLS,
    DecayingOLS,
    Grouped,
    ResidualDrift,
    RollingOLS,
    StreamolsError,
    fit,
    from_bytes,
    regress,
)

CAP = 20 * 10**9
PIECE = 1_000_000


def rows(count, width, keys=1, seed=0):
    """Every slope is 1."""
    values = np.random.default_rng(seed).normal(size=(width + 1, count))
    frame = pl.DataFrame({f"x{j}": column for j, column in enumerate(values[1:])})
    return frame.with_columns(key=np.arange(count) % keys, y=values.sum(axis=0))


def pieces(count, width, keys=1, length=PIECE):
    return (rows(length, width, keys, seed) for seed in range(count // length))


def slope_of_groups(groups):
    return groups.results()["params.x0"].median()


def effects():
    """fixed effects: 20 million rows of movers, 2 million units and 100,000 firms, clustered"""
    formula = f"y ~ {' + '.join(FEATURES)} | unit + firm + year"
    return regress(panel("movers", 20_000_000), formula, cluster="unit").params["x0"]


def lags():
    """100 lags with fourth moments: 10 million rows of 5 features, saved and opened"""
    model = fit(pieces(10_000_000, 5), "y", exclude=["key"], model=OLS(lags=100, fourth_moments=True))
    return from_bytes(model.to_bytes()).result("HAC").params["x0"]


def folds():
    """100 folds: a million rows of 300 features, and the lasso's path"""
    dealt = fit(pieces(1_000_000, 300, length=50_000), "y", exclude=["key"], folds=100)
    return dealt.cross_validate().best.params["x0"]


def windows():
    """a million windows of 20 rows: a path of 30 million rows, saved and opened"""
    fleet = Grouped(RollingOLS(20), "key")
    for piece in pieces(30_000_000, 3, keys=1_000_000):
        fleet.learn_path(piece.drop("y"), piece["y"])
    return slope_of_groups(from_bytes(fleet.to_bytes()))


def decay():
    """a million decaying fits: a path of 30 million rows, saved and opened"""
    fleet = Grouped(DecayingOLS(20), "key")
    for piece in pieces(30_000_000, 3, keys=1_000_000):
        fleet.learn_path(piece.drop("y"), piece["y"])
    return slope_of_groups(from_bytes(fleet.to_bytes()))


def ticks_with_leaps(model):
    """A fleet after 30 ticks, a night, and 4 more. Every key has rows in doubt, and one in 100 has had a stray."""
    fleet, keys = Grouped(model, "key"), 1_000_000
    for tick, piece in enumerate(pieces(34 * keys, 1, keys)):
        times = 1.7e9 + 60 * tick + 40_000 * (tick >= 30) + 3e7 * (tick == 25) * (np.arange(keys) % 100 == 0)
        fleet.learn_many(piece.drop("y"), piece["y"], t=times)
    opened = from_bytes(fleet.to_bytes())
    assert opened.dropped["t"] == keys // 100
    return slope_of_groups(opened)


def leaps():
    """a million windows in time, all with rows in doubt after a gap, saved and opened"""
    return ticks_with_leaps(RollingOLS("20m"))


def gates():
    """the same under decay, with a gate and an alarm for each key"""
    return ticks_with_leaps(DecayingOLS("20m", outliers="drop", drift=ResidualDrift()))


def tables():
    """a table of 10 million states of one feature, there and back"""
    groups = fit(pieces(30_000_000, 1, 10_000_000, 10_000_000), "y", model=Grouped(OLS(), "key"))
    return Grouped.from_table(groups.to_table()).pooled().params["x0"]


def learning(model, width, keys):
    def trial():
        frame = rows(keys, width, keys)
        model.learn_many(frame.drop("y"), frame["y"])

    return trial


def many_effects():
    keys = {f"key{j}": np.arange(2_000_000) for j in range(32)}
    OLS(terms=f"1 | {' + '.join(keys)}").learn_many(keys, np.ones(2_000_000))


TRIALS = (effects, lags, folds, windows, decay, leaps, gates, tables)
PAST = {
    "32 effects of 2 million levels each": many_effects,
    "1,000 lags of 500 features": learning(OLS(lags=1000), 500, 1000),
    "100 lags for each of 100,000 keys": learning(Grouped(OLS(lags=100), "key"), 10, 100_000),
    "1,000 folds of 2,000 features": lambda: fit(rows(5000, 2000), "y", folds=1000),
    "a million decaying fits of 30 features": learning(Grouped(DecayingOLS(20), "key"), 30, 1_000_000),
    "a table of 20 million states": lambda: fit(
        rows(20_000_000, 1, 20_000_000), "y", model=Grouped(OLS(), "key")
    ).to_table(),
}


def child(name):
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    started = time.perf_counter()
    if name in PAST:
        try:
            PAST[name]()
        except StreamolsError:
            return f"| {name} | refused in {time.perf_counter() - started:.1f} s, its making included |"
        raise AssertionError("it was not refused")
    trial = globals()[name]
    assert abs(trial() - 1) < 0.01
    return f"| {trial.__doc__} | {time.perf_counter() - started:.0f} s, peak {peak_memory() / 1e9:.1f} GB |"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(child(sys.argv[1]), flush=True)
    else:
        print(f"| trial, within {CAP / 1e9:.0f} GB | result |\n|---|---|", flush=True)
        for name in (*(trial.__name__ for trial in TRIALS), *PAST):
            subprocess.run([sys.executable, __file__, name], check=True)
