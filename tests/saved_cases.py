"""Models that hold more than their sums, each with a way to go on. tests/states has their files: never change one."""

import numpy as np
import pandas as pd

from streamols import OLS, DecayingOLS, Grouped, MergeError, ResidualDrift, RollingOLS

_I = np.arange(60)
ROWS = pd.DataFrame({"key": _I % 3, "x": _I * _I % 11 / 4, "ts": 1.7e9 + _I, "y": _I / 8 + _I * 7 % 13})


def delayed(model, stale=False):
    def begin():
        (taught := model.clone()).learn_path(ROWS[:40], ROWS.y[:40], delay=4)
        if stale:
            taught.learn_one({"key": 1, "x": 1.0, "ts": 1.7e9 + 39}, 50.0)
        return taught

    return begin, lambda taught: taught.learn_path(ROWS[40:], ROWS.y[40:], delay=4).prediction.tolist()


def leaping(model):
    """One stray time has been set aside, and another is still in doubt."""
    rows = ROWS.assign(ts=ROWS.ts + 1e7 * np.isin(_I, [20, 39]))

    def begin():
        (taught := model.clone()).learn_many(rows[:40], rows.y[:40])
        return taught

    def go_on(taught):
        taught.learn_many(rows[40:], rows.y[40:])
        return [taught.n_dropped, *taught.predict_many(rows)]

    return begin, go_on


def unlearned():
    rows = ROWS.assign(x=np.where(_I == 0, 1e14, np.where(_I == 3, 1e7, ROWS.x)))

    def begin():
        (groups := Grouped(OLS(["x"]), "key")).learn_many(rows, rows.y)
        groups.unlearn_many(rows[:1], rows.y[:1])
        return groups

    def go_on(groups):
        try:
            groups.unlearn_many(rows[3:4], rows.y[3:4])
        except MergeError:  # as it must be, after what the first row has cost
            return list(groups.predict_many(ROWS))

    return begin, go_on


def dropped(model):
    def begin():
        (groups := Grouped(model, "key")).learn_many(ROWS, ROWS.y.mask(_I % 6 == 1))
        return groups

    return begin, lambda groups: [*(each.n_dropped for _, each in groups.items()), *groups.predict_many(ROWS)]


CASES = {
    "delayed": delayed(OLS(["x"])),
    "delayed-fleet": delayed(Grouped(RollingOLS(9, ["x"]), "key"), stale=True),
    "leaping-decay": leaping(DecayingOLS("9s", ["x"], time="ts")),
    "leaping-fleet": leaping(Grouped(DecayingOLS("9s", ["x"], time="ts"), "key")),
    "leaping-windows": leaping(Grouped(RollingOLS("30s", ["x"], time="ts"), "key")),
    "unlearned": unlearned(),
    "dropped-window": dropped(RollingOLS("30s", ["x"], missing="drop", time="ts")),
    "dropped-lags": dropped(OLS(["x"], missing="drop", lags=2, time="ts")),
    "dropped-effects": dropped(OLS(terms="ts | x", missing="drop")),
}


def watched(model):
    """One key's gate is widened, and another's first rows, of which one is wild, await their review."""
    rows = ROWS.assign(key=np.where(_I % 3, 0, 1), y=ROWS.y + 1e4 * np.isin(_I, [6, 37, 38, 52]))

    def begin():
        (taught := model.clone()).learn_many(rows[:40], rows.y[:40])
        return taught

    def go_on(taught):
        path = taught.learn_path(rows[40:], rows.y[40:], scores=True)
        return [taught.n_dropped, *path.score, *path.drift, *taught.predict_many(rows)]

    return begin, go_on


_WATCHED = {"outliers": "drop", "drift": ResidualDrift(false_alarm_every=100)}
SINCE_FORMAT_3 = {
    "watched-decay": watched(Grouped(DecayingOLS("30s", ["x"], time="ts", **_WATCHED), "key")),
    "watched-windows": watched(Grouped(RollingOLS(30, ["x"], **_WATCHED), "key")),
}
