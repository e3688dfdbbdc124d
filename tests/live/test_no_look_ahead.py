"""No output of a path depends on a row that is not yet due. `LOOK_AHEAD_TRIALS=5000` runs it for longer."""

import os

import numpy as np
import pandas as pd
import pytest
from streams import KINDS

from streamols import OLS, DecayingOLS, Grouped, RollingOLS, from_bytes

DESIGNS = [
    {"features": ["x", "z"]},
    {"terms": "x + C(g)"},
    {"terms": "x * C(g) + C(h)"},
    {"terms": "z + C(g):C(h)"},
    {"terms": "0 + x + C(g) + C(h)"},
    {"terms": "x + C(g, Treatment('b'))"},
]
PENALTIES = [{}, {"l2": 3.0}, {"l2": 0.5, "min_periods": 4}]
DELAYS = [None, None, 1, 5, "0s", "12s"]
TRIALS = int(os.environ.get("LOOK_AHEAD_TRIALS", "48"))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_rows(rng, length):
    rows = pd.DataFrame(rng.normal([0, 5, 100], size=(length, 3)), columns=["x", "z", "y"])
    rows["key"], rows["ts"] = rng.integers(3, size=length), 1.7e9 + np.cumsum(rng.integers(0, 8, length))
    rows["g"] = rng.choice(list("abcd"), length, p=rng.dirichlet([0.3, 1, 2, 2]))
    rows["h"] = rng.choice(list("uv"), length, p=rng.dirichlet([0.5, 2]))
    rows["w"] = rng.choice([0.0, 1.0, 2.5], length, p=[0.04, 0.6, 0.36])
    for column in ("x", "y"):
        rows.loc[rng.random(length) < 0.04, column] = np.nan
    return rows


def random_model(rng):
    kind, settings = pick(rng, list(KINDS.values()))
    model = kind(missing="drop", **settings | {"time": "ts"} | pick(rng, DESIGNS) | pick(rng, PENALTIES))
    return Grouped(model, "key") if rng.random() < 0.5 else model


def outputs(model, rows, cuts=(), between=lambda model: model, **options):
    """The path of several calls, as one table. A call that lacks a column has NaN in it."""
    model, frames = model.clone(), []
    for part in np.split(np.arange(len(rows)), cuts):
        some = rows.iloc[part]
        frames.append(model.learn_path(some, some.y, some.w, bse=True, **options).to_frame("pandas"))
        model = between(model)
    path = pd.concat(frames)
    # Contrasts with a stand-in for a named baseline have columns only in a call that ends without that baseline.
    is_named = "Treatment" in (model.spec.terms or "")
    return path.drop(columns=[name for name in path if is_named and ".C(g)[" in name])


def assert_same(ours, theirs):
    ours, theirs = ours.align(theirs)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-6, atol=1e-7, err_msg=name)


def saved_and_opened(model):
    return from_bytes(model.to_bytes())


def mutated_alike(model):
    model.mutate({"model": {"l2": model.model.l2}} if isinstance(model, Grouped) else {"l2": model.l2})
    return model


def blind_to(rows, changed, delay, keyed):
    """Which rows come before the changed one is due. Other keys' rows never have its label."""
    same = (rows.key == rows.key[changed]) | (not keyed)
    if isinstance(delay, str):
        is_due = (rows.ts >= rows.ts[changed] + int(delay[:-1])) & (rows.ts > rows.ts[changed])
    else:
        is_due = same.cumsum() >= same.cumsum()[changed] + (delay or 0)
    return ~(same & is_due)


@pytest.mark.parametrize("seed", sorted({*range(TRIALS), 69, 99}))
def test_a_row_that_is_not_yet_due_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    model, delay, rows = random_model(rng), pick(rng, DELAYS), random_rows(rng, 70)
    cuts, changed = np.sort(rng.integers(1, 70, rng.integers(4))), rng.integers(5, 70)
    options = {"delay": delay, "residuals": delay is None}
    between = pick(rng, [lambda model: model, saved_and_opened, mutated_alike])
    path = outputs(model, rows, cuts, between, **options)

    future = random_rows(rng, 70).assign(ts=rows.ts + 9)
    future.loc[rng.integers(changed, 70), "g"] = "A"  # a new baseline
    other = outputs(model, pd.concat([rows[:changed], future[changed:]]), cuts, between, **options)
    assert_same(path[:changed], other[:changed])

    relabelled = rows.assign(y=rows.y + 1000 * (rows.index == changed))
    blind = blind_to(rows, changed, delay, isinstance(model, Grouped))
    assert_same(path[blind], outputs(model, relabelled, cuts, between, **options)[blind])

    whole = outputs(model, rows, **options)
    assert_same(path[["prediction", "sigma2"]], whole[["prediction", "sigma2"]])


@pytest.mark.parametrize("seed", range(TRIALS // 3))
def test_a_backtest_equals_the_live_run(seed):
    rng = np.random.default_rng(seed)
    model, rows = random_model(rng), random_rows(rng, 40).dropna().query("w > 0")
    path, keyed = outputs(model, rows, [rng.integers(1, 20)]), isinstance(model, Grouped)
    for row, figures in zip(rows.to_dict("records"), path.to_dict("records"), strict=True):
        expected = np.nan if keyed and row["key"] not in model else model.predict_one(row)
        assert figures["prediction"] == pytest.approx(expected, rel=1e-6, abs=1e-7, nan_ok=True)
        model.learn_one(row, row["y"], row["w"])
        params = (model[row["key"]] if keyed else model).result().params
        for name, value in figures.items():
            if name.startswith("params.") and not np.isnan(value):
                assert value == pytest.approx(params[name[7:]], rel=1e-6, abs=1e-7)


def late_baseline(length, at):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=length), "g": rng.choice(["b", "c"], length), "w": 1.0})
    rows.loc[at, "g"] = "a"
    return rows.assign(y=rows.x + 3 * (rows.g == "c") + rng.normal(size=length), ts=1.7e9 + rows.index)


def test_a_new_baseline_in_the_next_call_releases_no_label():
    model, rows = OLS(terms="x + C(g)"), late_baseline(60, 55)
    paths = [
        outputs(model, rows.assign(y=rows.y + shift * (rows.index == 39)), [40], delay=5) for shift in (0, 99)
    ]
    moved = ~np.isclose(paths[0].prediction, paths[1].prediction, equal_nan=True)
    assert moved.argmax() == 44


def test_a_late_first_level_does_not_move_the_penalty():
    model, rows = OLS(terms="x + C(g)", l2=5.0), late_baseline(30, 29)
    assert_same(outputs(model, rows)[:29], outputs(model, rows[:29]))


@pytest.mark.parametrize(
    "between",
    [
        lambda model: model.mutate({"l2": 1.0}) or model,
        lambda model: model.learn_one({"x": np.nan, "ts": 1.7e9 + 39}, 1.0) or model,
        lambda model: model.clone() + model,
    ],
    ids=["mutate", "dropped row", "merge into a blank"],
)
def test_what_teaches_a_key_nothing_releases_no_label(between):
    model, rows = DecayingOLS("1h", ["x"], missing="drop", time="ts"), late_baseline(60, 55)
    changed = rows.assign(y=rows.y + 99 * (rows.index == 39))
    assert_same(*(outputs(model, some, [40], between, delay=5)[:44] for some in (rows, changed)))


def test_a_stray_time_at_the_end_of_a_call_releases_no_label():
    model, rows = RollingOLS("20s", ["x"], time="ts"), late_baseline(60, 55)
    rows.loc[39, "ts"] += 10**7
    changed = rows.assign(y=rows.y + 99 * (rows.index == 38))
    assert_same(*(outputs(model, some, [40], delay=5)[:43] for some in (rows, changed)))


@pytest.mark.parametrize("model", [OLS(["x"]), DecayingOLS(1e18, ["x"]), RollingOLS(99, ["x"])], ids=str)
def test_a_live_row_that_leaves_the_coefficients_as_they_were_still_counts(model):
    model = model.clone()
    model.learn_path({"x": [0, 1, 2]}, [1, 3, 5], delay=9)
    model.predict_one({"x": 3.0})
    model.learn_one({"x": 3.0}, 7.0)
    assert model.learn_path({"x": [4]}, [9], delay=9).prediction == pytest.approx([9])
