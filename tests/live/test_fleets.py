"""Many keys that come and go."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import digits, exact_fit
from streams import KINDS, by_row, expected_fit, inputs, model_of, stream

import streamols
from streamols import OLS, DecayingOLS, Grouped, RollingOLS, StreamolsError, from_bytes, threads


def params_of(model):
    return list(model.result().params.values())


@pytest.mark.parametrize("kind", KINDS)
def test_pop_and_expire_return_what_they_remove(kind):
    fleet, rows = model_of(kind, keyed=True, time="ts"), stream(600, keys=8)
    rows = rows[(rows.key > 2) | (rows.index < 300)]
    fleet.learn_many(*inputs(fleet, rows))
    last = rows.groupby("key").ts.max()
    assert fleet.results("pandas").set_index("key").last_time.to_dict() == last.to_dict()
    dropped = fleet.n_dropped

    np.testing.assert_allclose(params_of(fleet.pop(5)), expected_fit(fleet, rows[rows.key == 5]).params, 1e-9)
    assert (5 in fleet, len(fleet), fleet.pop(5, None)) == (False, 7, None)
    with pytest.raises(KeyError):
        fleet.pop(5)
    expired = from_bytes(fleet.expire(before=last[3:].min()).to_bytes())
    assert (sorted(expired), sorted(fleet), fleet.n_dropped) == ([0, 1, 2], [3, 4, 6, 7], dropped)
    for key, model in (*expired.items(), *fleet.items()):
        np.testing.assert_allclose(params_of(model), expected_fit(fleet, rows[rows.key == key]).params, 1e-9)

    again = rows[rows.key == 5][-12:]
    by_row(fleet, again)
    np.testing.assert_allclose(params_of(fleet[5]), expected_fit(fleet, again).params, 1e-9)
    assert fleet.keys()[-1] == 5


def test_tumbling_windows_take_bounded_memory():
    fleet, closed, sizes = Grouped(OLS(time="ts"), ["sensor", "hour"]), [], []
    for hour in range(40):
        now = dt.datetime(2026, 1, 1, tzinfo=dt.UTC) + dt.timedelta(hours=hour)
        table = {"sensor": [1, 1, 2, 2], "hour": [hour] * 4, "x": [0, 1, 0, 1], "ts": [now] * 4}
        fleet.learn_many(table, [0, hour, 0, -hour])
        closed.append(fleet.expire(before=now).results())
        sizes.append(fleet._store.table.capacity)
    assert pl.concat(closed[1:])["params.x"].to_list() == [s * hour for hour in range(39) for s in (1, -1)]
    assert closed[-1]["last_time"][0] == now - dt.timedelta(hours=1)
    assert max(sizes[20:]) <= max(sizes[:20])


def test_the_pooled_fit_forgets_a_popped_group():
    fleet = Grouped(OLS(), "g")
    fleet.learn_many({"g": [1, 1, 2, 2], "x": [0, 1, 0, 1]}, [1, 3, 50, 40])
    assert fleet.predict_one({"g": 9, "x": 0}) == 25.5
    fleet.pop(2)
    assert (fleet.predict_one({"g": 2, "x": 0}), fleet.pooled().nobs, fleet.nobs) == (1, 2, 2)
    with pytest.raises(StreamolsError, match="time='ts'"):
        fleet.expire(before=0)


@pytest.mark.parametrize("template", [RollingOLS(20), OLS()], ids=["window", "plain"])
def test_every_fit_of_a_long_fleet_path_keeps_14_digits(template):
    rng = np.random.default_rng(0)
    key = np.minimum(rng.geometric(0.3, 6000), 12)
    X = np.column_stack([1.7e9 + np.arange(6000.0), rng.normal(size=6000)])
    y = X @ [2, 1] + rng.normal(size=6000)
    path = Grouped(template, "key").learn_path({"key": key, "t": X[:, 0], "u": X[:, 1]}, y, bse=True)
    for row in range(1000, 6000, 97):
        own = np.flatnonzero(key[: row + 1] == key[row])[-getattr(template, "window", 6000) :]
        if len(own) > 3:
            truth = exact_fit(X[own], y[own])
            assert digits([*path.params[row], *path.bse[row]], [*truth.params, *truth.bse]) >= 14


@pytest.mark.parametrize("template", [RollingOLS(3), DecayingOLS(3)], ids=["window", "decay"])
def test_ticks_of_very_many_keys(template):
    fleet, count = Grouped(template, "key"), 50_000
    key = np.arange(count)
    for tick in range(9):
        table = {"key": key[::-1] if tick % 2 else key, "x": np.full(count, tick)}
        if tick > 1:
            np.testing.assert_allclose(fleet.predict_many(table), 1 + table["key"] * tick, 1e-12)
        fleet.learn_many(table, 1 + table["key"] * tick)
    np.testing.assert_allclose(fleet.results()["params.x"], key, atol=1e-9)


def test_rows_without_a_key_get_nothing():
    fleet = Grouped(RollingOLS(5, missing="drop"), "g")
    assert np.isnan(fleet.learn_path({"g": [None], "x": [1]}, [1]).prediction).all()
    path = fleet.learn_path({"g": ["a", None, "a", "a"], "x": [0, 9, 1, 2]}, [1, 9, 3, 5])
    np.testing.assert_array_equal(path.prediction, [np.nan, np.nan, 1, 5])
    np.testing.assert_array_equal(path.params[:, 1], [np.nan, np.nan, 2, 2])
    assert (fleet.nobs, fleet.dropped) == (3, {"g": 2})


def test_groups_too_large_for_the_memory_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(threads, "_memory", lambda: 4e9)
    fleet = Grouped(OLS(terms="C(level)"), "g")
    with pytest.raises(StreamolsError, match=r"2,000 groups of 1,000 columns would take 16\.\d GB"):
        fleet.learn_many({"g": np.arange(2000), "level": np.arange(2000) % 1000}, np.ones(2000))
    assert fleet.is_blank
    series = Grouped(OLS(lags=1000), 0)
    with pytest.raises(StreamolsError, match=r"2,000 groups of 10 columns would take 4\.6 GB"):
        series.learn_many(np.arange(2000.0).repeat(11).reshape(-1, 11), np.ones(2000))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["plain", "window", "timed-decay"])
@pytest.mark.parametrize("design", ["open", "declared", "formula"])
def test_the_polars_expression_is_the_path(kind, lazy, design):
    fleet, rows = model_of(kind, design, keyed=True), stream(300)
    frame = pl.from_pandas(rows if fleet.timed else rows.drop(columns="ts")).with_columns(note=pl.lit("text"))
    expression = streamols.polars.path(fleet, "y", weights="w", delay=2, bse=True)
    query = (frame.lazy() if lazy else frame).with_columns(expression).filter(pl.col("b") > 0)
    for _ in range(2):
        table = (query.collect(engine="streaming") if lazy else query).unnest("path")
    assert fleet.is_blank
    expected = fleet.learn_path(*inputs(fleet, rows), delay=2, bse=True).to_frame("pandas")[rows.b > 0]
    pd.testing.assert_frame_equal(table.to_pandas()[expected.columns], expected.reset_index(drop=True))


def test_the_polars_expression_names_what_it_refuses():
    rows = pl.DataFrame({"g": ["b", "c", "a"], "x": [1.0, 2.0, None], "y": [1.0, 2.0, 3.0]})
    with pytest.raises(StreamolsError, match="row 2, column 'x': the value is missing"):
        rows.select(streamols.polars.path(OLS(["x"]), "y"))
    with pytest.raises(StreamolsError, match="a level that the model has not learned"):
        rows.select(streamols.polars.path(streamols.fit(rows[:2], formula="y ~ C(g)"), "y"))
    with pytest.raises(StreamolsError, match="name of a column, not a Expr"):
        streamols.polars.path(OLS(), pl.col("y") * 2)
