"""Groups that learn without a sort: many rows to a key, or one."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from reference import digits, exact_fit, hard_case, learned

import streamols
from streamols import OLS, DataError, DecayingOLS, Grouped
from streamols.data.keys import factorize_integers

SECOND = dt.timedelta(seconds=1)
ROWS, KEYS = 3000, 7


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def threads(request, monkeypatch):
    monkeypatch.setattr(streamols.threads, "_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(streamols.threads, "_limit", request.param)


def keyed(keys, X):
    return {"key": keys, **dict(enumerate(X.T))}


def weights(kind, rng):
    return {
        "none": None,
        "lognormal": rng.lognormal(size=ROWS),
        "over 40 digits": 10 ** rng.uniform(-20, 20, ROWS),
        "a few heavy rows": np.where(np.arange(ROWS) % 40 == 39, 1e12, 1.0),
    }[kind]


def assert_exact(groups, keys, X, y, w):
    for key, nobs, sigma2, *figures in groups.results().rows():
        own = keys == key
        truth = exact_fit(X[own], y[own], None if w is None else w[own])
        assert nobs == own.sum()
        assert digits([*figures, sigma2], [*truth.params, *truth.bse, truth.sigma2]) >= 14


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("kind", ["none", "lognormal", "over 40 digits", "a few heavy rows"])
@pytest.mark.parametrize("case", ["epoch-ns", "tight-fit", "mixed-scales", "near-collinear", "far apart"])
def test_many_rows_to_a_key_are_exact(case, kind):
    rng = np.random.default_rng(0)
    keys, w = rng.integers(KEYS, size=ROWS), weights(kind, rng)
    X, y = hard_case("near-collinear" if case == "far apart" else case)
    if case == "far apart":
        X, y = np.c_[X[:, 0] + (keys - 3) * 1e12, rng.normal(size=ROWS) + 10.0**keys], y - 1e9 * keys
    assert_exact(learned(Grouped(OLS(), "key"), keyed(keys, X), y, w), keys, X, y, w)


@pytest.mark.parametrize(("far", "weight"), [(0.1, 1e-30), (1e80, 1e-200)])
def test_a_light_far_first_row_costs_no_digits(far, weight):
    keys, w, (X, y) = np.arange(ROWS) % KEYS, np.ones(ROWS), hard_case("epoch-seconds")
    X = X.copy()
    X[:KEYS, 0], w[:KEYS] = far, weight
    assert_exact(learned(Grouped(OLS(), "key"), keyed(keys, X), y, w), keys, X, y, w)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("timed", [False, True])
def test_decay_is_exact(timed):
    """A half-life of one row or one second makes each decay a power of 2, which the reference can hold."""
    rng = np.random.default_rng(0)
    keys, w, (X, y) = rng.integers(KEYS, size=ROWS), rng.lognormal(size=ROWS), hard_case("epoch-ns")
    t = np.arange(ROWS) // 100 + rng.integers(3, size=ROWS)
    groups = Grouped(DecayingOLS(SECOND if timed else 1), "key")
    for rows in np.array_split(np.arange(ROWS), 2):
        groups.learn_many(keyed(keys[rows], X[rows]), y[rows], w[rows], t[rows] if timed else None)
    for key, model in groups.items():
        own = keys == key
        ages = t[own].max() - t[own] if timed else np.arange(own.sum())[::-1]
        truth = exact_fit(X[own], y[own], w[own] * 0.5**ages)
        assert digits([model.intercept, *model.weights.values()], truth.params) >= 14
        assert model.nobs == pytest.approx((0.5**ages).sum(), rel=1e-15)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("ticks", [False, True], ids=["at once", "a row a key"])
@pytest.mark.parametrize(
    "template",
    [
        OLS(),
        OLS(weighting="frequency", time="t"),
        OLS(fourth_moments=True),
        OLS(terms="a*C(c)"),
        DecayingOLS(30),
        DecayingOLS(30, time="t"),
        DecayingOLS(900 * SECOND, time="t"),
    ],
    ids=str,
)
def test_each_group_is_the_model_of_its_rows(template, ticks):
    rng, count, length = np.random.default_rng(1), 21, 2100
    a, y, w = rng.normal(size=(3, length)) ** [[1], [1], [2]]
    a[rng.random(length) < 0.05], w[::13] = np.nan, 0
    keys = np.arange(length) % count
    frame = pl.DataFrame({"key": keys, "a": a, "c": rng.integers(2, size=length)})
    frame = (
        frame.with_columns(t=np.arange(length) + rng.integers(50, size=length)) if template.timed else frame
    )
    template = template.clone({"missing": "drop"})
    groups = Grouped(template, "key")
    for start in range(0, length, step := count if ticks else length // 2):
        groups.learn_many(frame[start : start + step], y[start : start + step], w[start : start + step])
        groups.predict_one({"key": "unseen", "a": 1.0, "c": 1})  # from now on the pooled state is kept up
    for key, model in groups.items():
        own = keys == key
        ours, alone = model.result(), learned(template.clone(), frame.filter(own).drop("key"), y[own], w[own])
        expected = alone.result()
        assert [*ours.params.values(), *ours.bse.values(), ours.nobs, ours.llf] == pytest.approx(
            [*expected.params.values(), *expected.bse.values(), expected.nobs, expected.llf],
            1e-12,
            nan_ok=True,
        )
        assert ours.n_dropped == expected.n_dropped
    if not template.spec.half_life:
        assert groups.pooled().params == pytest.approx(
            learned(template.clone(), frame.drop("key"), y, w).result().params, rel=1e-13
        )


@pytest.mark.parametrize("weighted", [False, True])
def test_a_million_like_rows_keep_an_exact_dependence(weighted):
    """Their rounding errors are all of one sign, and a single running sum would gather them into a pivot."""
    rng, length = np.random.default_rng(0), 2_000_000
    a, b = rng.choice(rng.integers(-(2**50), 2**50, 3) / 2.0**50, (2, length))
    columns = {"key": np.arange(length) % 2, "a": a, "b": b, "c": a + b}
    groups = learned(Grouped(OLS(), "key"), columns, rng.normal(size=length), 0.1 if weighted else None)
    assert [model.result().aliased for _, model in groups.items()] == [["c"], ["c"]]


@pytest.mark.parametrize("template", [OLS(), DecayingOLS(1e6)], ids=str)
def test_extreme_values_spoil_no_group(template):
    X, y = np.random.default_rng(0).normal(size=(ROWS, 2)), np.random.default_rng(1).normal(size=ROWS)
    X[1001] = 1e20
    keys, others = np.arange(ROWS) % 2, np.arange(ROWS) != 1001
    with pytest.raises(DataError, match=r"row 1001.*swamp"):
        learned(Grouped(template, "key"), keyed(keys, X), y)
    groups = learned(Grouped(template.clone({"invalid": "drop"}), "key"), keyed(keys, X), y)
    clean = learned(Grouped(template, "key"), keyed(keys[others], X[others]), y[others])
    assert groups.results()["params.0"].to_list() == pytest.approx(
        clean.results()["params.0"].to_list(), 1e-13
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("blank", [False, True])
@pytest.mark.parametrize("template", [OLS(), DecayingOLS(9)], ids=str)
def test_an_error_changes_nothing(template, blank):
    keys, (X, y) = np.arange(ROWS) % KEYS, hard_case("tight-fit")
    groups = Grouped(template, "key") if blank else learned(Grouped(template, "key"), keyed(keys, X), y)
    before = groups.to_bytes()
    with pytest.raises(DataError, match="row 2500, column 'y'"):
        groups.learn_many(keyed(keys + 1, X), np.where(np.arange(ROWS) == 2500, np.nan, y))
    assert groups.to_bytes() == before


@pytest.mark.parametrize("scale", [1, 2**40 + 1, 2**51])
@pytest.mark.parametrize("count", [1, 40, 4000])
def test_codes_follow_first_appearance(count, scale):
    values = (np.random.default_rng(0).integers(count, size=50_000) - count // 2) * scale
    codes, firsts = factorize_integers(values)
    assert values[firsts].tolist() == list(dict.fromkeys(values.tolist()))
    assert (values[firsts][codes] == values).all()
    assert (firsts == np.unique(codes, return_index=True)[1]).all()
