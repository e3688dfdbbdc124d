"""Windows in months and years hold the rows that polars' do."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

from streamols import Grouped, RollingOLS, StreamolsError, from_bytes

DAYS = pl.date_range(dt.date(1968, 11, 1), dt.date(1972, 6, 30), eager=True)


def frame_of(days):
    x, y = np.random.default_rng(0).normal(size=(2, len(days)))
    return pl.DataFrame({"day": days, "x": x, "y": y})


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize(("window", "step"), [("1mo", 1), ("7mo", 1), ("1y", 1), ("2y", 9)])
def test_every_window_is_polars(window, step, zone):
    rows = frame_of(DAYS.gather_every(step))
    slope = pl.cov("x", "y") / pl.col("x").var()
    truth = rows.rolling("day", period=window).agg(n=pl.len(), slope=slope)
    rows = rows.with_columns(pl.col("day").cast(pl.Datetime).dt.replace_time_zone(zone)) if zone else rows
    model = RollingOLS(window, ["x"], time="day")
    path = model.clone().learn_path(rows, rows["y"], statistics=True)
    assert path.nobs.tolist() == truth["n"].to_list()
    np.testing.assert_allclose(path.params[2:, 1], truth["slope"][2:], 1e-8)
    for row, count in zip(rows[:200].to_dicts(), truth["n"], strict=False):
        model.learn_one(row | {"day": row["day"].isoformat()} if count % 2 else row, row["y"])
        assert model.nobs == count


def test_a_fleet_saves_merges_and_expires_by_true_dates():
    rows = frame_of(DAYS).with_columns(key=pl.col("day") < dt.date(1972, 3, 1))
    halves = [Grouped(RollingOLS(window, ["x"], time="day"), "key") for window in ("1y", "12mo")]
    for half, part in zip(halves, (rows[::2], rows[1::2]), strict=True):
        half.learn_many(part, part["y"])
    fleet = from_bytes(halves[0].to_bytes()) + halves[1]
    last_times = [dt.datetime(1972, 2, 29), dt.datetime(1972, 6, 30)]
    assert fleet.results().select("nobs", "last_time").rows() == list(
        zip([366, 122], last_times, strict=True)
    )
    assert not fleet.expire(dt.date(1972, 2, 29)).keys()
    assert fleet.expire(dt.date(1972, 3, 1)).keys() == [True]


def test_a_delay_in_days_counts_true_days():
    rows, model = frame_of(DAYS[:200]), RollingOLS("2mo", ["x"], time="day")
    by_days, by_rows = (model.clone().learn_path(rows, rows["y"], delay=delay) for delay in ("5d", 5))
    np.testing.assert_allclose(by_days.prediction, by_rows.prediction)


def test_what_has_no_fixed_length_is_refused():
    (model := RollingOLS("1mo")).learn_one({"x": 1}, 1, t="2024-01-01T00:00Z")
    for attempt, cause in [
        (lambda: RollingOLS("1y", half_life="30d"), "in months"),
        (lambda: RollingOLS("1y", half_life="1mo"), "for a window alone"),
        (lambda: RollingOLS("0mo"), "is not a time"),
        (lambda: RollingOLS("200y"), "140 years"),
        (lambda: model.clone({"window": "30d"}, include_attributes=True), "another unit"),
        (lambda: model.learn_path({"x": [1]}, [1], t="2024-01-02T00:00Z", delay="1h"), "time zone"),
        (lambda: model.learn_many({"x": [1]}, [1], t=np.array(["2115-01-01"], "M8[D]")), "2112"),
        (lambda: model.clone().learn_one({"x": 1}, 1, t=20240801), "20240801 is no likely time"),
    ]:
        with pytest.raises(StreamolsError, match=cause):
            attempt()
