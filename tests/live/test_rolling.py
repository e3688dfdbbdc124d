"""Every window equals a fresh fit of its rows."""

import datetime as dt
import math
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import B_X, B_Y, as_rows, digits, exact_fit, fit_digits, hard_case, learned, learned_by_row

from streamols import OLS, DataError, DecayingOLS, MergeError, RollingOLS, StreamolsError

SECOND = dt.timedelta(seconds=1)
START = dt.datetime(2024, 3, 1)


def test_b_in_windows_of_three():
    model, fits = RollingOLS(3), []
    for x, y in zip(B_X, B_Y, strict=True):
        model.learn_one({"x": x}, y)
        fits.append((model.intercept, model.weights["x"], model.sigma2))
    assert fits[2:] == [(3 / 2, 1 / 2, 3 / 2), (4 / 3, 1, 8 / 3), (2 / 3, 1, 8 / 3)]


@pytest.mark.parametrize("case", ["epoch-seconds", "epoch-ns", "tight-fit", "near-collinear"])
@pytest.mark.parametrize("window", [5, 90])
def test_every_window_with_spikes_and_weights(case, window):
    X, y = (part[:450].copy() for part in hard_case(case))
    w = np.random.default_rng(0).lognormal(size=450)
    y[[0, 200]] = -1e12
    if case != "near-collinear":
        X[[0, 200], 0] = 1e12
    model, path = RollingOLS(window), RollingOLS(window).learn_path(X, y, w, bse=True)
    for i, x in enumerate(as_rows(X)):
        prediction = model.predict_one(x)
        assert path.prediction[i] == pytest.approx(prediction, rel=1e-14)
        model.learn_one(x, y[i], w[i])
        rows = slice(max(0, i + 1 - window), i + 1)
        if i > window and not 200 <= i < 200 + window:
            truth = exact_fit(X[rows], y[rows], w[rows])
            assert fit_digits(model.result(), truth) >= 14
            assert (
                digits(
                    [*path.params[i], *path.bse[i], path.sigma2[i]], [*truth.params, *truth.bse, truth.sigma2]
                )
                >= 14
            )


def test_a_stuck_sensor_is_aliased_and_recovers():
    x = np.r_[B_X, np.full(5, 0.1), B_X]
    path = RollingOLS(5).learn_path(x, np.tile(B_Y, 3))
    assert path.params[9, 0] == 3
    assert math.isnan(path.params[9, 1])
    assert path.params[[4, 14]].tolist() == [[1.4, 0.8]] * 2


@given(st.integers(0, 2**32), st.sampled_from([0, 3, 60]), st.sampled_from([4, 50, 400]))
def test_late_rows_take_their_place_however_they_arrive(seed, lateness, span):
    rng, length = np.random.default_rng(seed), 500
    t = np.cumsum(rng.integers(0, 3, length) + 500 * (rng.random(length) < 0.003)) - rng.integers(
        0, lateness + 1, length
    )
    X, y, w = rng.normal(size=(length, 2)), rng.normal(size=length), rng.integers(0, 4, length) / 2
    y[rng.random(length) < 0.05] = np.nan
    model, start = RollingOLS(span * SECOND, missing="drop"), 0
    counts = (w > 0) & ~np.isnan(y)
    clocks = np.maximum.accumulate(np.where(counts, t, -(10**9)))
    while start < length:
        way = rng.integers(12)
        stop = min(length, start + (1 if way > 1 else rng.integers(1, 80)))
        if way > 1:
            model.learn_one(as_rows(X[start:stop])[0], y[start], w[start], t=t[start])
        else:
            (model.learn_many if way else model.learn_path)(
                X[start:stop], y[start:stop], w[start:stop], t[start:stop]
            )
        inside = (counts & (t > clocks[stop - 1] - span))[:stop]
        fresh = learned(OLS(features=[0, 1]), X[:stop][inside], y[:stop][inside], w[:stop][inside])
        assert model.predict_one({0: 1.0, 1: 2.0}) == pytest.approx(
            fresh.predict_one({0: 1, 1: 2}), rel=1e-13
        )
        if way % 2:
            ours, theirs = model.result(), fresh.result()
            assert ours.nobs == theirs.nobs
            assert ours.sigma2 == pytest.approx(theirs.sigma2, rel=1e-14, nan_ok=True)
            assert ours.df_resid == 0 or ours.llf == pytest.approx(theirs.llf, rel=1e-12)
        start = stop
    assert model.result().n_dropped == np.isnan(y).sum() + (counts & (t <= clocks - span)).sum()


def test_a_window_is_open_at_its_old_edge_even_in_float_seconds():
    for base in (0.0, 1.7e9):
        t = [base + tenth / 10 for tenth in range(40)]
        model = RollingOLS(dt.timedelta(milliseconds=300))
        assert learned(model.clone(), np.arange(40), np.arange(40), t=t).result().nobs == 3
        for i, time in enumerate(t):
            model.learn_one({}, 1.0, t=time)
            assert model.result().nobs == min(i + 1, 3)


def test_skipped_rows_take_no_place_in_a_window_of_rows():
    model = learned(RollingOLS(5, missing="drop"), np.r_[B_X, 7, 8], np.r_[B_Y, np.nan, 9], [1] * 6 + [0])
    assert (model.intercept, model.result().nobs, model.result().n_dropped) == (1.4, 5, 1)


def test_a_batch_far_larger_than_the_window():
    X, y = np.random.default_rng(0).normal(size=(2, 2_500_000))
    model = learned(RollingOLS(50), X, y)
    assert fit_digits(model.result(), exact_fit(X[-50:], y[-50:])) >= 14
    X[-1] = np.inf
    before = model.to_bytes()
    with pytest.raises(DataError, match="row 2499999"):
        model.learn_many(X, y)
    assert model.to_bytes() == before


def test_memory_is_about_that_of_the_rows():
    X = np.random.default_rng(0).normal(size=(100_000, 5))
    learned(RollingOLS(9), X, X[:, 0]).predict_one({0: 1.0})  # loads the kernels
    tracemalloc.start()
    model = learned(RollingOLS(100_000), X, X[:, 0])
    model.predict_one({0: 1.0})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2.1 * 8 * 6 * 100_000


def test_features_come_and_go():
    model = learned_by_row(RollingOLS(5), B_X, B_Y)
    for x, y, z in zip(B_X, B_Y, [1, 0, 0, 0, 1], strict=True):
        model.learn_one({0: x, "z": z} if z else {0: x}, y)
    assert (model.intercept, model.weights) == (26 / 15, {0: 0.8, "z": -5 / 6})
    assert model.predict_one({"z": 1}) == 0.9


TIMED = [RollingOLS(3 * SECOND), DecayingOLS(3 * SECOND)]
NAIVE = [START + i * SECOND for i in range(5)]
AWARE = [
    t.replace(tzinfo=dt.timezone(dt.timedelta(hours=i))) + dt.timedelta(hours=i) for i, t in enumerate(NAIVE)
]
UTC = [t.astimezone(dt.UTC) for t in AWARE]


@pytest.mark.parametrize("model", TIMED, ids=str)
@pytest.mark.parametrize(
    "t",
    [
        NAIVE,
        AWARE,
        np.array(NAIVE, "M8[s]"),
        np.array(NAIVE, "M8[ns]"),
        pd.Series(NAIVE),
        pd.DatetimeIndex(UTC).tz_convert("Asia/Tokyo"),
        pl.Series(UTC),
        pa.array(NAIVE),
        np.arange(5, dtype=np.float32),
        pl.Series([1.7e9 + i for i in range(5)]),
    ],
)
def test_every_kind_of_time(model, t):
    expected = learned(model.clone(), B_X, B_Y, t=range(5)).result().params
    assert learned(model.clone(), B_X, B_Y, t=t).result().params == pytest.approx(expected, rel=1e-15)
    by_row = model.clone()
    for x, y, time in zip(B_X, B_Y, t.to_pylist() if isinstance(t, pa.Array) else t, strict=True):
        by_row.learn_one({0: x}, y, t=time)
    assert by_row.result().params == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize("model", TIMED, ids=str)
@pytest.mark.parametrize(
    ("t", "cause"),
    [
        (None, "missing"),
        (math.nan, "missing"),
        (pd.NaT, "missing"),
        (np.datetime64("NaT", "ns"), "missing"),
        (math.inf, "between the years"),
        (1.7e12, "seconds since 1970"),
        (10**30, "seconds since 1970"),
        (dt.datetime(9999, 1, 1), "between the years"),
        (np.datetime64("3000-01-01"), "between the years"),
        ("01/03/2024", "ISO 8601"),
        ("20240301", "ISO 8601"),
        (True, "neither"),
        (AWARE[0], "time zone"),
    ],
)
def test_a_bad_time_changes_nothing(model, t, cause):
    model = learned(model.clone(), B_X, B_Y, t=NAIVE)
    before = model.to_bytes()
    with pytest.raises(DataError, match=cause):
        model.learn_one({0: 1.0}, 1.0, t=t)
    for learn in (model.learn_many, model.learn_path):
        with pytest.raises(DataError, match=cause):
            learn(B_X[:1], B_Y[:1], t=np.array([t]))
    assert model.to_bytes() == before


@pytest.mark.parametrize("kind", [RollingOLS, DecayingOLS])
def test_settings_and_times_that_make_no_sense(kind):
    for length in (0, -1, math.nan, "1 month", "0s", -SECOND, np.timedelta64(1, "M")):
        with pytest.raises(StreamolsError, match=r"window|half_life"):
            kind(length)
    with pytest.raises(StreamolsError, match="timedelta"):
        kind(10).learn_one({}, 1.0, t=5)
    assert kind(pd.Timedelta("1h")).to_bytes() == kind(np.timedelta64(1, "h")).to_bytes()


@pytest.mark.parametrize("kind", [RollingOLS, DecayingOLS])
def test_rows_of_two_models_have_no_common_order(kind):
    model = learned(kind(5), B_X, B_Y)
    with pytest.raises(MergeError, match="no common order"):
        model + model
    assert (kind(5) + model).weights == (model + kind(5)).weights == model.weights


def test_a_bad_time_in_a_list_names_its_own_row():
    times = [np.datetime64("2024-03-01"), np.datetime64("2024-03-02"), np.datetime64("NaT", "D")]
    with pytest.raises(DataError, match="row 2, column 't'"):
        RollingOLS(SECOND).learn_many(B_X[:3], B_Y[:3], t=times)


def test_windows_of_time_merge():
    early = learned(RollingOLS(5 * SECOND), {"x": [9, 0, 2]}, [9, 1, 2], t=[-1, 0, 2])
    late = learned(RollingOLS(5 * SECOND), {"x": [1, 3, 4], "z": [0, 0, 1]}, [3, 5, 4], t=[1, 3, 4])
    truth = exact_fit(np.c_[B_X, [0, 0, 0, 0, 1]], B_Y)
    for total in (early + late, late + early):
        assert fit_digits(total.result(), truth) >= 14
        assert total.result().n_dropped == 0


def test_keys_that_have_left_make_room_for_new_ones():
    model = RollingOLS(4, max_features=8)
    for i in range(100):
        model.learn_one({"x": i % 3, f"event{i // 2}": 1.0}, 2 * (i % 3))
    assert model.predict_one({"x": 1, "event49": 1.0}) == 2
    assert list(model.weights) == ["event48", "event49", "x"]
