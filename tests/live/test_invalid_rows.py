"""A row that cannot be learned is refused or skipped, and costs nothing else."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamols import OLS, DataError, DecayingOLS, Grouped, RollingOLS, fit, from_bytes
from streamols.models import store

FILL, START = 3.4e38, 1_767_225_600.0


def readings(length=120):
    a, b, noise = np.random.default_rng(0).uniform(1, 2, (3, length))
    rows = np.arange(length)
    return pd.DataFrame(
        {"key": rows % 3, "a": a, "b": b, "ts": START + 60 * rows, "y": a - b + noise, "w": 1.0}
    )


def singly(model, rows):
    for row in rows.to_dict("records"):
        model.learn_one(row, row["y"], row["w"])


def whole(model, rows):
    model.learn_many(rows, rows.y, rows.w)


def as_path(model, rows):
    model.learn_path(rows, rows.y, rows.w)


def in_ticks(model, rows):
    for start in range(0, len(rows), 3):
        whole(model, rows[start : start + 3])


every_route = pytest.mark.parametrize("route", [singly, whole, as_path, in_ticks])
NEVER_FORGET_A_FILL = {
    "plain": OLS(["a", "b"]),
    "terms": OLS(terms="a + I(2 * b)"),
    "rows": DecayingOLS(60, ["a", "b"]),
    "time": DecayingOLS("1h", ["a", "b"], time="ts"),
    "groups": Grouped(OLS(["a", "b"]), "key"),
    "fourth": Grouped(OLS(["a", "b"], fourth_moments=True), "key"),
    "fleet": Grouped(DecayingOLS("1h", ["a", "b"], time="ts"), "key"),
}


def dropping(model):
    return model.clone({"model": {"invalid": "drop"}} if isinstance(model, Grouped) else {"invalid": "drop"})


@every_route
@pytest.mark.parametrize("fill", [FILL, -1e20])
@pytest.mark.parametrize("model", NEVER_FORGET_A_FILL.values(), ids=NEVER_FORGET_A_FILL)
def test_a_row_that_would_swamp_the_fit_is_refused_when_it_is_learned(model, fill, route):
    rows, refusing, skipping, clean = readings(), model.clone(), dropping(model), model.clone()
    rows.loc[60, ["a", "b"]] = fill
    whole(refusing, rows[:60])
    before = refusing.to_bytes()
    with pytest.raises(DataError, match=r"cannot be learned, since .* swamp") as refusal:
        route(refusing, rows[60:])
    assert (refusal.value.row, refusing.to_bytes()) == (None if route is singly else 0, before)
    route(skipping, rows)
    whole(clean, rows.drop(60))
    assert skipping.dropped == {refusal.value.column: 1}
    np.testing.assert_allclose(skipping.predict_many(readings()), clean.predict_many(readings()), 1e-10)


@every_route
@pytest.mark.parametrize("at", [0, 1, 2, 3, 4, 7, 10])
@pytest.mark.parametrize(("fill", "columns"), [(FILL, ["a", "b"]), (-1e20, ["a", "b"]), (FILL, ["a", "y"])])
@pytest.mark.parametrize("name", ["plain", "time", "groups", "fleet"])
def test_so_is_one_among_a_keys_first_rows(name, fill, columns, at, route):
    rows, model = readings(30), NEVER_FORGET_A_FILL[name]
    rows.loc[at, columns] = fill
    with pytest.raises(DataError, match=r"cannot be learned, since .* swamp"):
        route(model.clone(), rows)
    route(skipping := dropping(model), rows)
    whole(clean := model.clone(), rows.drop(at))
    np.testing.assert_allclose(skipping.predict_many(readings()), clean.predict_many(readings()), 1e-10)


def test_a_huge_first_value_does_not_excuse_a_later_fill():
    rows, model = readings(), Grouped(OLS(["a", "b"]), "key")
    rows.loc[0, "a"], rows.loc[61, ["a", "b"]] = FILL, FILL
    with pytest.raises(DataError, match="cannot be learned"):
        singly(model, rows)


@pytest.mark.parametrize("route", [singly, whole, in_ticks])
@pytest.mark.parametrize("fault", [{"a": FILL, "b": FILL}, {"a": FILL, "key": 9}], ids=["two", "singleton"])
def test_so_is_one_with_fixed_effects(fault, route):
    rows, model = readings(), OLS(terms="a + b | key")
    rows.loc[60, list(fault)] = list(fault.values())
    route(skipping := dropping(model), rows)
    whole(model, rows.drop(60))
    assert (skipping.weights, skipping.n_dropped) == (pytest.approx(model.weights, 1e-10), 1)


def test_a_tick_of_many_keys_names_the_row_that_would_swamp_its_key():
    fleet, rows = (
        Grouped(DecayingOLS(60, ["a", "b"]), "key"),
        readings(1000).assign(key=np.arange(1000) % 100),
    )
    whole(fleet, rows[:900])
    rows.loc[977, ["a", "b"]] = FILL
    with pytest.raises(DataError, match="row 77, column 'a'"):
        whole(fleet, rows[900:])


@pytest.mark.parametrize("model", NEVER_FORGET_A_FILL.values(), ids=NEVER_FORGET_A_FILL)
def test_columns_that_are_always_huge_soon_take_the_quick_way(model, monkeypatch):
    rows, model = readings().assign(a=lambda rows: 1e18 * rows.a, b=lambda rows: 1e12 * rows.b), model.clone()
    singly(model, rows[:6])
    monkeypatch.delattr(store, "refuse_swamping")
    singly(model, rows[6:60])
    whole(model, rows[60:])
    assert model.n_dropped == 0


SKIPPING = {
    "plain": OLS(terms="a + log(b)", time="ts"),
    "window": RollingOLS("1h", terms="a + log(b)", time="ts"),
    "fleet": Grouped(DecayingOLS("1h", terms="a + log(b)", time="ts"), "key"),
}
FAULTS = {
    7: ("a", np.inf),
    8: ("y", -np.inf),
    30: ("ts", np.nan),
    31: ("ts", 1e13),
    50: ("b", -1.0),
    119: ("w", -1.0),
}


def faulty():
    rows = readings()
    for row, (column, value) in FAULTS.items():
        rows.loc[row, column] = value
    return rows


@every_route
@pytest.mark.parametrize("model", SKIPPING.values(), ids=SKIPPING)
def test_invalid_rows_are_skipped_and_counted(model, route):
    rows, skipping, clean = faulty(), dropping(model), model.clone()
    with pytest.raises(DataError):
        route(model.clone(), rows)
    route(skipping, rows)
    whole(clean, rows.drop(list(FAULTS)))
    np.testing.assert_allclose(skipping.predict_many(readings()), clean.predict_many(readings()), 1e-10)
    assert from_bytes(skipping.to_bytes()).dropped == {"a": 1, "y": 1, "ts": 2, "b": 1, "w": 1}
    assert (skipping + skipping).n_dropped == 12


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("model", SKIPPING.values(), ids=SKIPPING)
def test_an_invalid_row_has_nan_in_a_path_and_in_predictions(model, library):
    rows, model = faulty(), dropping(model)
    clean, table = rows.drop(list(FAULTS)), library(rows)
    expected = model.clone().learn_path(clean, clean.y, bse=True, scores=True)
    path = model.learn_path(table, table["y"], table["w"], bse=True, scores=True)
    for name in "prediction", "params", "bse", "score":
        np.testing.assert_allclose(getattr(path, name)[clean.index], getattr(expected, name))
        assert np.isnan(getattr(path, name)[list(FAULTS)]).all()
    predictions = np.asarray(model.predict_many(table))
    assert np.flatnonzero(np.isnan(predictions)).tolist() == [7, 50]
    np.testing.assert_allclose([model.predict_one(row) for row in rows.to_dict("records")], predictions)


@pytest.mark.parametrize("model", SKIPPING.values(), ids=SKIPPING)
def test_an_invalid_row_has_no_score_or_interval(model):
    whole(model := dropping(model), readings())
    rows = faulty().to_dict("records")
    scores = [model.score_one(row, row["y"], row["w"]) for row in rows]
    assert np.flatnonzero(np.isnan(scores)).tolist() == [7, 8, 50, 119]
    means = [model.predict_dist_one(row).mode for row in rows]
    np.testing.assert_allclose(means, model.predict_many(faulty()))
    if isinstance(model, Grouped):
        found = model.predict_interval_many(faulty(), w=np.arange(1.0, 121))
        expected = model.predict_interval_many(readings(), w=np.arange(1.0, 121))
        expected.loc[[7, 50]] = np.nan
        pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize("settings", [{"lags": 2}, {}], ids=["lags", "delay"])
def test_the_rows_after_a_wrong_clock_are_not_skipped_as_out_of_order(settings):
    model, rows = OLS(["a"], time="ts", invalid="drop", **settings), readings()
    rows.loc[9, "ts"] += 1e9
    with pytest.raises(DataError, match=r"row 10.*needs the rows in order"):
        model.learn_many(rows, rows.y) if settings else model.learn_path(rows, rows.y, delay="1h")
    assert model.nobs == 0


def test_other_mistakes_are_still_errors():
    model, x = OLS(invalid="drop"), [np.inf, 1.0, None, 2.0]
    with pytest.raises(DataError, match="row 2, column 'x': the value is missing"):
        model.learn_many({"x": x}, [1, 2, 3, 4])
    with pytest.raises(DataError, match="has 3 rows"):
        model.learn_many({"x": x}, [1, 2, 3])
    assert model.is_blank


def test_a_batch_with_no_valid_row():
    model = DecayingOLS("1h", invalid="drop")
    model.learn_many({"x": [1, 2]}, [1, 2], t="never")
    assert np.isnan(model.learn_path(np.array([[np.inf]]), [1], t=START).prediction).all()
    assert (model.nobs, model.result().n_invalid, model.dropped) == (0, 3, {"t": 2, 0: 1})
    assert "Rows dropped as invalid: 3 (t: 2, 0: 1)." in model.result().notes


def test_many_infinities_are_found_in_one_pass(monkeypatch):
    x, passes, learn = np.where(np.arange(5000) % 5, 1.0, np.inf), [], store.Store.learn_many
    monkeypatch.setattr(store.Store, "learn_many", lambda *given: passes.append(1) or learn(*given))
    (model := OLS(invalid="drop")).learn_many({"x": x}, np.ones(5000))
    assert (model.nobs, model.n_dropped, len(passes)) == (4000, 1000, 2)


def test_invalid_rows_of_a_file(tmp_path):
    (rows := faulty().drop(31)).to_csv(path := tmp_path / "rows.csv", index=False)
    model = fit(path, "y", weights="w", model=dropping(SKIPPING["window"]))
    whole(clean := SKIPPING["window"].clone(), rows.drop(list(FAULTS), errors="ignore"))
    assert (model.weights, model.n_dropped) == (pytest.approx(clean.weights), 5)
