"""A stray time costs neither the model nor the later rows; real gaps and rows in any order still work."""

import datetime as dt
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from river import evaluate, metrics
from streams import expected_fit

from streamols import OLS, DataError, DecayingOLS, Grouped, RollingOLS, fit, from_bytes
from streamols.live import gate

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
        {0: YEAR_2036},
        {1: YEAR_2036},
        {100: START + 2000},
        dict.fromkeys(range(100, 108), START + DAY),
        {100: START + DAY, 101: YEAR_2036, 102: START + 2 * DAY, 104: START + DAY},
        dict.fromkeys(range(20, 240, 20), YEAR_2036),
    ],
    ids=lambda strays: f"{list(strays)[:4]}-{max(strays.values()) - START:.0f}",
)
def test_a_stray_time_is_set_aside_and_counted(model, route, strays):
    rows = readings([strays.get(row, START + row) for row in range(240)])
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
    # The row after it is predicted from it alone, since nothing yet says that the gap is not real.
    np.testing.assert_allclose(path.prediction[2:], np.where(x == 101, 200, 2 * x)[2:])


def minutes(strays, rows=600):
    return readings(START + 60.0 * np.arange(rows) + [strays.get(row, 0) for row in range(rows)])


@pytest.mark.parametrize("route", [singly, whole])
@pytest.mark.parametrize(
    "strays", [{300: 365 * DAY, 301: 365 * DAY - 60}, {300: DAY / 3}], ids=["twice", "8h"]
)
@pytest.mark.parametrize("model", [RollingOLS("2h", time="ts"), DecayingOLS("1h", time="ts")], ids=str)
def test_strays_stay_out_once_the_stream_has_passed_their_time(model, strays, route):
    model = route(model.clone(), rows := minutes(strays, 820))
    assert_is_the_fit_of(model, rows.drop(list(strays)))
    assert model.result().n_stray == model.n_dropped == len(strays)


def test_a_date_two_years_ahead_among_daily_rows():
    rows = readings(START + DAY * (np.arange(400) + 730 * (np.arange(400) == 200)))
    assert whole(DecayingOLS("30d", time="ts"), rows).nobs == pytest.approx(43.8, abs=0.05)


@every_model
@every_route
def test_a_straggler_just_after_a_real_gap_costs_no_row(model, route):
    times = START + np.arange(130.0) + DAY * (np.arange(130) >= 100)
    times[103] -= DAY
    model = route(model.clone(), rows := readings(times))
    assert_is_the_fit_of(model, rows)
    assert (model[0] if isinstance(model, Grouped) else model).result().n_stray == 0


@every_model
@every_route
def test_a_stray_among_rows_that_each_leap(model, route):
    rows = readings(START + 2400 * (np.arange(210) // 5) + 9 * DAY * np.isin(range(210), [50, 99, 100, 200]))
    model = route(model.clone(), rows)
    assert_is_the_fit_of(model, rows.drop([50, 99, 100, 200]))
    assert model.n_dropped == 4


@every_model
@pytest.mark.parametrize("route", [singly, whole, as_path])
def test_rows_that_come_too_late_are_counted_and_warned_of(model, route, caplog):
    model = route(
        model.clone(), readings(START + np.arange(100) + 99 * DAY * np.isin(range(100), range(30, 39)))
    )
    assert (model.n_dropped, model.dropped) == (61, {"t": 61})
    assert from_bytes(model.to_bytes()).dropped == {"t": 61}
    assert [("is ignoring its rows" in line, "2026-04-10" in line) for line in caplog.messages] == [
        (True, True)
    ]


@pytest.mark.parametrize("route", [singly, whole])
@pytest.mark.parametrize("name", ["window", "decays"])
def test_a_past_clock_among_the_first_rows_does_not_excuse_a_future_one(name, route):
    for past, future in combinations(range(10), 2):
        rows = minutes({past: -365 * DAY, future: 365 * DAY}, 16)
        model = route(MODELS[name].clone(), rows)
        assert_is_the_fit_of(model, rows.drop([past, future]))


@pytest.mark.parametrize("route", [singly, whole])
@pytest.mark.parametrize("years", [(-1, -1, 1), (-1, 1, -1), (1, 1, -1)], ids=str)
def test_nor_do_two_once_a_key_has_three_right_ones(years, route):
    for places in combinations(range(3, 9), 3):
        rows = minutes(dict(zip(places, 365 * DAY * np.array(years), strict=True)), 20)
        assert_is_the_fit_of(route(MODELS["decay"].clone(), rows), rows.drop(list(places)))


@every_model
@pytest.mark.parametrize("route", [singly, whole])
def test_rows_far_apart_that_come_newest_first_are_all_real(model, route):
    model = route(model.clone(), rows := readings(START - 90 * DAY * np.arange(6)))
    assert (model[0] if isinstance(model, Grouped) else model).result().n_stray == 0
    assert model.predict_one({"key": 0, "a": rows.a[0], "b": rows.b[0]}) == pytest.approx(rows.y[0])


def strays_by_the_rule(times, memory):
    """The places of the rows that a key in order sets aside, if it never comes to their times."""
    trusted, doubts, strays = times[0], [], []
    for place, time in enumerate(times):
        if trusted - time < memory:
            strays += [row for row in doubts if times[row] - max(time, trusted) > memory]
        doubts = [row for row in doubts if row not in strays] + [place]
        while doubts and (len(doubts) > 8 or times[doubts[0]] - trusted <= memory):
            trusted = max(trusted, times[doubts.pop(0)])
    return strays


@pytest.mark.parametrize("route", [singly, whole, as_path, cut_and_saved])
@pytest.mark.parametrize("name", ["window", "decay"])
@pytest.mark.parametrize("gaps", [0.01, 0.6])
def test_random_gaps_and_strays_follow_the_rule(name, gaps, route):
    rng, row = np.random.default_rng(3), np.arange(700)
    times = (
        START
        + np.cumsum(np.where(rng.random(700) < gaps * (row < 690), 9000, 20))
        + rng.integers(30, size=700)
    )
    wrong = np.convolve(rng.random(700) < 0.01, [1, 1, 0, 1])[:700] * (row > 20) + (row == 693)
    rows = readings(times + 400 * DAY * wrong)
    strays = strays_by_the_rule(rows.ts.tolist(), 600 if name == "window" else 1800)
    model = route(MODELS[name].clone(), rows)
    assert model.result().n_stray == len(strays) > 8
    assert_is_the_fit_of(model, rows.drop(strays))


@pytest.mark.parametrize("name", ["windows", "decays"])
@pytest.mark.parametrize("times", ["sparse", "stray", "shuffled"])
def test_a_batch_with_odd_times_is_learned_in_a_few_passes_as_its_rows_are(name, times, monkeypatch):
    rng, ticks = np.random.default_rng(0), np.arange(4000) // 100
    odd = {
        "sparse": DAY * ticks,
        "stray": ticks + 400 * DAY * (rng.random(4000) < 0.02) * (ticks < 39),
        "shuffled": 30 * DAY * rng.permutation(ticks),
    }
    rows, passes, learn = readings(START + odd[times]).assign(key=np.arange(4000) % 100), [], gate.learn
    live = singly(MODELS[name].clone(), rows)
    monkeypatch.setattr(gate, "learn", lambda *given: passes.append(~given[1].idle_rows()) or learn(*given))
    model = whole(MODELS[name].clone(), rows)
    assert len(passes) <= (40 if times == "shuffled" else 2)
    assert np.concatenate(passes).sum() <= 4000 + 100 * (times == "shuffled")
    assert model.dropped == live.dropped
    np.testing.assert_allclose(*(each.predict_many(features(model, rows)) for each in (model, live)), 1e-6)


@pytest.mark.parametrize("years", [(5, 4.999, 0, 9, 7), (0, 5, 9, 7), (0, 5, 9, 3)], ids=str)
def test_a_few_rows_far_apart_in_no_order_are_all_real(years):
    model = whole(MODELS["window"].clone(), rows := readings(START + 365 * DAY * np.array(years)))
    assert model.result().n_stray == 0
    assert model.predict_one({"a": 0, "b": 0}) == pytest.approx(rows.y[rows.ts.idxmax()])


@every_model
@every_route
@pytest.mark.parametrize("late", [1, 3])
def test_a_late_row_is_counted_once_while_a_stray_is_in_doubt(model, route, late):
    wrong = {30: 365 * DAY} | dict.fromkeys(range(31, 31 + late), -365 * DAY)
    model = route(model.clone(), rows := minutes(wrong, 38))
    assert_is_the_fit_of(model, rows.drop(list(wrong)))
    result = (model[0] if isinstance(model, Grouped) else model).result()
    assert (result.n_stray, result.n_late) == (1, late)


@pytest.mark.parametrize("route", [singly, whole, as_path, cut_and_saved])
@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("is_fill", [True, False])
def test_rows_that_the_gate_sets_aside_make_no_others_late(is_fill, by, route, caplog):
    model, wrong = DecayingOLS("40m", time="ts", outliers="drop"), list(range(92, 101))
    rows = minutes(dict.fromkeys(wrong, 365 * DAY), 240)
    rows.loc[wrong * is_fill, "y"] = -9999
    model = route(Grouped(model, by) if by else model, rows)
    result = (model[0] if by else model).result()
    assert (result.n_late, len(caplog.messages)) == ((0, 0) if is_fill else (139, 1))
    if is_fill:
        assert result.n_outliers == 9
        assert_is_the_fit_of(model, rows.drop(wrong))


def unruly(seed, rows=150):
    """Three keys' rows, with gaps, strays, stragglers and missing labels."""
    rng = np.random.default_rng(seed)
    times = START + np.cumsum(rng.choice([20, 9000], rows, p=[0.97, 0.03]))
    wrong = rng.choice([0, DAY, 9e8, -4000], rows, p=[0.85, 0.07, 0.04, 0.04])
    frame = readings(times + wrong).assign(key=rng.integers(3, size=rows), w=rng.uniform(1, 2, rows))
    return frame.assign(y=frame.y.mask(rng.random(rows) < 0.05)), np.sort(rng.choice(rows, 6))


@every_model
@pytest.mark.parametrize("seed", range(2))
def test_a_backtest_equals_the_live_run_for_any_batching_and_across_saves(model, seed):
    settings = {"missing": "drop", "l2": 1.0}
    blank = model.clone({"model": settings} if isinstance(model, Grouped) else settings)
    (rows, cuts), live, predictions = unruly(seed), blank.clone(), []
    for x, y, w in zip(features(model, rows).to_dict("records"), rows.y, rows.w, strict=True):
        is_blank = isinstance(live, Grouped) and not (x["key"] in live and live[x["key"]].nobs)
        predictions.append(np.nan if is_blank else live.predict_one(x))
        live.learn_one(x, y, w)
    assert live.n_dropped > rows.y.isna().sum()
    for edges in ([], cuts):
        pathed, batched, paths = blank.clone(), blank.clone(), []
        for part in (rows.iloc[places] for places in np.split(np.arange(len(rows)), edges) if len(places)):
            paths.append(pathed.learn_path(features(model, part), part.y, part.w).prediction)
            batched.learn_many(features(model, part), part.y, part.w)
            pathed, batched = from_bytes(pathed.to_bytes()), from_bytes(batched.to_bytes())
            batched = Grouped.from_table(batched.to_table()) if isinstance(model, Grouped) else batched
        np.testing.assert_allclose(np.concatenate(paths), predictions, 1e-6, 1e-9)
        for other in pathed, batched:
            assert other.dropped["t"] == live.dropped["t"]
            np.testing.assert_allclose(*(m.predict_many(features(model, rows)) for m in (other, live)), 1e-6)


def test_one_keys_stray_does_not_send_a_table_of_states_key_by_key(monkeypatch):
    rows = readings(START + np.arange(500) + 99 * DAY * (np.arange(500) == 207))
    fleet, taken = whole(MODELS["decays"].clone(), rows := rows.assign(key=np.arange(500) % 20)), []
    take = type(fleet._store).take
    monkeypatch.setattr(type(fleet._store), "take", lambda *given: taken.append(1) or take(*given))
    opened = Grouped.from_table(fleet.to_table())
    assert (len(taken), opened.keys(), opened.dropped) == (1, fleet.keys(), {"t": 1})
    assert_is_the_fit_of(Grouped.from_table(opened.to_table()), rows[rows.key == 0])


@pytest.mark.parametrize("name", ["decay", "decays"])
def test_rows_that_have_faded_away_count_for_min_periods_live_as_in_a_path(name):
    settings = {"min_periods": 5}
    live = MODELS[name].clone({"model": settings} if name == "decays" else settings)
    rows, predictions = minutes(dict.fromkeys(range(15, 22), 9 * DAY), 22), []
    path = live.clone().learn_path(features(live, rows), rows.y)
    for row in range(22):
        predictions.append(live.predict_one(features(live, rows).to_dict("records")[row]))
        singly(live, rows[row : row + 1])
    np.testing.assert_allclose(path.prediction[1:], predictions[1:], 1e-6)


def test_a_level_that_comes_later_has_no_say_in_a_path_with_a_stray():
    rows, model = minutes({20: DAY}, 60), RollingOLS("2h", terms="a + C(g)", time="ts")
    rows["g"] = np.where(rows.index > 50, 0, 1 + rows.index % 2)
    early, path = (model.clone().learn_path(some, some.y) for some in (rows[:45], rows))
    np.testing.assert_allclose(path.prediction[:45], early.prediction)
    for name, column in zip(early.names, early.params.T, strict=True):
        np.testing.assert_allclose(path.params[:45, path.names.index(name)], column)


def test_a_bad_value_after_a_stray_is_named_by_its_row():
    rows = minutes({20: DAY}, 60)
    with pytest.raises(DataError, match="row 40, column 'y'"):
        whole(model := RollingOLS("2h", time="ts"), rows.assign(y=rows.y.mask(rows.index == 40, np.inf)))
    assert model.is_blank


@pytest.mark.parametrize("name", ["windows", "decays"])
def test_rows_after_a_gap_take_the_quick_way(name, monkeypatch):
    rows = readings(START + np.arange(200) + DAY * (np.arange(200) >= 100)).assign(key=np.arange(200) % 5)
    model = whole(MODELS[name].clone(), rows[:100])
    monkeypatch.delattr(type(model._store), "_learn_unusual")
    assert_is_the_fit_of(singly(model, rows[100:]), rows[rows.key == 0])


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


@every_model
def test_a_stray_time_that_ends_a_batch_of_fit_is_still_on_trial(model):
    rows, model = readings(START + 10.0 * np.arange(90)), model.clone()
    rows.loc[59, "ts"] = YEAR_2036
    for number, start in enumerate(range(0, 90, 30)):
        fit(rows[start : start + 30], "y", features=["a", "b"], model=model, batch_id=number)
    assert model.n_dropped == 1
    assert_is_the_fit_of(model, rows.drop(59))
