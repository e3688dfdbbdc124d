"""A stray time costs neither the model nor the later rows; real gaps and rows in any order still work."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from river import evaluate, metrics
from streams import expected_fit

from streamols import OLS, DataError, DecayingOLS, Grouped, RollingOLS, from_bytes

START, YEAR_2036, DAY = 1_767_225_600.0, 2_082_758_400.0, 86_400.0
MODELS = {
    "window": RollingOLS("10m", time="ts"),
    "decay": DecayingOLS("10m", time="ts"),
    "windows": Grouped(RollingOLS("10m", time="ts"), "key"),
    "decays": Grouped(DecayingOLS("10m", time="ts"), "key"),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def readings(times):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, len(times)))
    return pd.DataFrame({"key": 0, "a": a, "b": b, "ts": times, "y": 2 * a + noise, "w": 1.0})


def features(model, rows):
    return rows[["key"] * isinstance(model, Grouped) + ["a", "b", "ts"]]


def singly(model, rows):
    for x, y in zip(features(model, rows).to_dict("records"), rows.y, strict=True):
        model.learn_one(x, y)
    return model


def whole(model, rows):
    model.learn_many(features(model, rows), rows.y)
    return model


def as_path(model, rows):
    model.learn_path(features(model, rows), rows.y)
    return model


def cut_and_saved(model, rows):
    for part in np.split(np.arange(len(rows)), [1, 101, 102, 201]):
        model = from_bytes(whole(model, rows.iloc[part]).to_bytes())
    return model


def as_shards(model, rows):
    return sum(whole(model.clone(), rows[start : start + 150]) for start in range(0, len(rows), 150))


every_route = pytest.mark.parametrize("route", [singly, whole, as_path, cut_and_saved, as_shards])


def assert_is_the_fit_of(model, rows):
    result, truth = (model[0] if isinstance(model, Grouped) else model).result(), expected_fit(model, rows)
    np.testing.assert_allclose([result.nobs, *result.params.values()], [truth.nobs, *truth.params], 1e-9)


@every_model
@every_route
@pytest.mark.parametrize(
    "strays",
    [
        {100: YEAR_2036},
        {0: YEAR_2036},
        {1: YEAR_2036},
        {100: YEAR_2036, 200: YEAR_2036 + 100},
        {100: START + DAY},
    ],
    ids=str,
)
def test_a_stray_time_is_set_aside_and_counted(model, route, strays):
    rows = readings([strays.get(row, START + row) for row in range(400)])
    model = route(model.clone(), rows)
    assert_is_the_fit_of(model, rows.drop(list(strays)))
    assert (model.n_dropped, model.dropped) == (len(strays), {"t": len(strays)})


@every_model
@every_route
@pytest.mark.parametrize("order", ["forward", "backward", "shuffled"])
@pytest.mark.parametrize("gap", [DAY, 300 * DAY])
def test_a_real_gap_in_any_order(model, route, order, gap):
    rows = readings(START + np.arange(400) * 3 + gap * (np.arange(400) >= 300))
    rows = {"forward": rows, "backward": rows[::-1], "shuffled": rows.sample(frac=1, random_state=1)}[order]
    assert_is_the_fit_of(route(model.clone(), rows), rows)


@every_model
@pytest.mark.parametrize("seed", range(5))
def test_shuffled_rows_of_a_long_time_with_a_stray(model, seed):
    rows = readings([*(START + np.arange(2000) * 60), YEAR_2036]).sample(frac=1, random_state=seed)
    assert_is_the_fit_of(whole(model.clone(), rows), rows.drop(2000))


@every_model
def test_the_first_row_after_a_gap_counts_at_once(model):
    model = whole(model.clone(), readings([*(START + np.arange(50)), START + 9 * DAY]))
    assert (model.nobs, model.n_dropped) == (1, 0)


@pytest.mark.parametrize("name", ["windows", "decays"])
def test_a_whole_tick_with_a_stray_time_and_keys_on_different_clocks(name):
    model, rows = MODELS[name].clone(), readings(START + np.arange(600) // 3).assign(key=np.arange(600) % 3)
    rows.loc[rows.key == 2, "ts"] += 400 * DAY
    rows.loc[300:302, "ts"] = YEAR_2036
    for start in range(0, 600, 3):
        whole(model, rows[start : start + 3])
    assert model.n_dropped == 3
    for key, own in rows.drop([300, 301, 302]).groupby("key"):
        assert_is_the_fit_of(model[key], own)


def test_a_path_goes_on_past_a_stray():
    x = np.arange(400.0)
    path = RollingOLS("10m").learn_path({"x": x}, 2 * x, t=np.where(x == 100, YEAR_2036, START + x))
    np.testing.assert_allclose(path.prediction[2:], np.where(x == 100, np.nan, 2 * x)[2:])


@every_model
def test_a_bad_row_after_a_leap_changes_nothing(model):
    model = whole(model.clone(), readings([*(START + np.arange(50)), YEAR_2036]))
    before = model.to_bytes()
    for route in (singly, whole, as_path):
        with pytest.raises(DataError, match="not finite"):
            route(model, readings([START + 50]).assign(y=np.inf))
    assert model.to_bytes() == before


@pytest.mark.parametrize(
    "model", [OLS(time="ts"), RollingOLS("1h", time="ts"), DecayingOLS("1h", time="ts")], ids=str
)
def test_rows_carry_their_time_through_rivers_evaluation(model):
    moments = [dt.datetime(2026, 1, 1) + dt.timedelta(minutes=i) for i in range(200)]
    for spelt in (moments, [moment.isoformat() for moment in moments]):
        rows, taught = [({"x": i % 7, "ts": t}, 1 + 2 * (i % 7)) for i, t in enumerate(spelt)], model.clone()
        assert evaluate.progressive_val_score(rows, taught, metrics.MAE()).get() == pytest.approx(3 / 200)
        assert taught.weights == pytest.approx({"x": 2})
    with pytest.raises(DataError, match="column 'ts'"):
        model.clone().learn_many({"x": [1]}, [1])


@pytest.mark.parametrize("way", ["row", "batch", "path"])
@pytest.mark.parametrize("features", [None, ["x"]])
@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("kind", [RollingOLS, DecayingOLS])
def test_dates_written_as_numbers_are_not_taken_for_seconds(kind, by, features, way):
    def count(times, span="3d"):
        model = kind(span, time="day", features=features)
        model = Grouped(model, by) if by else model
        rows = pd.DataFrame({"day": times, "x": [1.0, 2.0, 4.0]} | ({by: 1} if by else {}))
        if way == "row":
            for row in rows.to_dict("records"):
                model.learn_one(row, 1.0)
        else:
            (model.learn_many if way == "batch" else model.learn_path)(rows, rows.x)
        return (model[1] if by else model).result().nobs

    for first in 20240801, 202408, 19000.5:
        with pytest.raises(DataError, match=f"'day': {first} is no likely time in seconds"):
            count([first, first + 1, first + 4])
    assert count([1e8, 1e8 + 1, 1e8 + 4]) == pytest.approx(3, 1e-3)
    assert count([20240801, 20240802, 20240805], "1h") == pytest.approx(3, 1e-3)
