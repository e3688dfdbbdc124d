import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from engine_cases import require_engine
from path_cases import PATH_CASES, SETTINGS, assert_same_path, single_path, ticks

from streamols import OLS, DataError, Grouped, RollingOLS, StreamolsError, fit_paths, from_bytes
from streamols.fitting.distributed import shards_of

require_engine("dask")

import dask.dataframe as dd  # noqa: E402

ROWS = ticks()
FRAME = dd.from_pandas(ROWS, npartitions=5)


@pytest.mark.parametrize("case", PATH_CASES)
def test_the_path_is_that_of_a_single_process(case):
    fleet, weights, options = PATH_CASES[case]
    lazy = fit_paths(FRAME, "y", model=fleet, weights=weights, keep=["row"], shards=7, **options)
    table, expected = lazy.compute(), single_path(fleet.clone(), ROWS, weights, **options)
    assert_same_path(table, expected)
    assert fleet.is_blank
    assert lazy.dtypes.equals(table.dtypes)
    kept = [*np.atleast_1d(fleet.by), "at", "row"]
    pd.testing.assert_frame_equal(table.sort_index()[kept], ROWS[kept], check_dtype=False, check_exact=True)
    lacking = set(expected) - set(table)
    assert (
        all("kind" in name or "Intercept" in name for name in lacking) if case == "category" else not lacking
    )


@pytest.mark.parametrize("case", PATH_CASES)
def test_a_saved_fleet_goes_on(case):
    blank, weights, options = PATH_CASES[case]
    is_early = ROWS["at"] < ROWS["at"].median()
    single_path(fleet := blank.clone(), ROWS[is_early], weights, **options)
    later, saved = dd.from_pandas(ROWS[~is_early], npartitions=3), from_bytes(fleet.to_bytes())
    table = fit_paths(later, "y", model=saved, weights=weights, keep=["row"], shards=9, **options).compute()
    assert_same_path(table, single_path(blank.clone(), ROWS, weights, **options).loc[ROWS.row[~is_early]])


def test_without_a_time_the_order_is_the_frames_and_each_window_is_numpys():
    rows = ROWS.dropna()[["city", "x", "y"]].astype({"city": "category"})
    frame = dd.from_pandas(rows, npartitions=9)
    frame = frame.map_partitions(lambda part: part[abs(part.index - 450) > 150])  # some are left empty
    table = fit_paths(frame, "y", model=Grouped(RollingOLS(10), "city")).compute()
    for _, own in frame.compute().groupby("city"):
        slopes = [np.polyfit(own.x[i - 10 : i], own.y[i - 10 : i], 1)[0] for i in range(10, len(own) + 1)]
        assert table.loc[own.index[9:], "params.x"].tolist() == pytest.approx(slopes, rel=1e-9)


def test_a_categorical_column_is_a_category_and_in_a_product_leaves_no_coefficient():
    rows, fleet = ROWS.astype({"kind": "category"}), Grouped(OLS(terms="x * kind", **SETTINGS), "city")
    table = fit_paths(dd.from_pandas(rows, npartitions=3), "y", model=fleet).compute().sort_index()
    assert list(table) == ["city", "at", "sigma2", "prediction"]
    np.testing.assert_allclose(table.prediction, single_path(fleet, rows).prediction.sort_index(), rtol=1e-9)


def test_a_shards_keys_are_learned_in_one_call(monkeypatch):
    calls, learn_path = [], Grouped.learn_path
    lazy = fit_paths(FRAME, "y", model=PATH_CASES["window in rows"][0], shards=3)
    monkeypatch.setattr(Grouped, "learn_path", lambda *a, **k: calls.append(1) or learn_path(*a, **k))
    assert (len(lazy.compute()), len(calls)) == (len(ROWS), 3)


def test_a_keys_shard_never_changes_nor_depends_on_its_type():
    assert shards_of(["123456789"], 2**32).tolist() == [0xCBF43926]  # CRC-32's published check value
    noon = dt.datetime(2030, 1, 1, 12, tzinfo=dt.UTC)
    for same in (
        [1, 1.0, True, Decimal("1.0"), "1"],
        [noon, noon.astimezone(dt.timezone(dt.timedelta(hours=3)))],
    ):
        assert len({*shards_of(same, 2**32), *shards_of(same[:1], 2**32)}) == 1
        assert len(set(shards_of([("a", key) for key in same], 2**32))) == 1
    assert np.bincount(shards_of(range(64_000), 64)).max() < 1200


def test_a_bad_value_is_named_by_its_key_and_time():
    rows = ROWS.dropna()
    frame = dd.from_pandas(rows.assign(x=rows.x.where(rows.row != 100, np.inf)), npartitions=2)
    with pytest.raises(DataError) as caught:
        fit_paths(frame, "y", model=Grouped(OLS(["x"], time="at"), "city")).compute()
    assert str(caught.value).startswith(
        f"the row with city = {rows.city[100]}, at = {rows['at'][100]}, column 'x'"
    )


@pytest.mark.parametrize("bad", [None, "soon"])
def test_a_bad_time_is_dropped_or_named_as_in_a_single_process(bad):
    times = [bad if i == 7 else f"2030-01-01 00:{i:02}" for i in range(40)]
    rows = pd.DataFrame(
        {"k": np.arange(40) % 2, "x": np.arange(40) ** 0.5, "y": np.arange(40.0), "at": times}
    )
    frame, settings = dd.from_pandas(rows, npartitions=3), {"window": "9m", "features": ["x"], "time": "at"}
    fleet = Grouped(RollingOLS(**settings, invalid="drop"), "k")
    found = fit_paths(frame, "y", model=fleet).compute().sort_index().prediction
    np.testing.assert_allclose(found, fleet.learn_path(rows, rows.y).prediction, rtol=1e-9)
    with pytest.raises(DataError, match=r"^the row with k = 1, at = \S+, column 'at'"):
        fit_paths(frame, "y", model=Grouped(RollingOLS(**settings), "k")).compute()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": OLS()}, "must be a Grouped"),
        ({"keep": ["rwo"]}, "no column 'rwo'"),
        ({"keep": "row"}, "takes a list"),
        ({"keep": ["prediction"]}, "cannot keep 'prediction'"),
        ({"delay": 1, "residuals": True}, "take no delay"),
        ({"shards": 0}, "shards must be a positive"),
        ({"frame": ROWS}, "use model.learn_path"),
    ],
)
def test_mistakes_are_refused_before_any_work(keywords, message):
    usual = {"frame": FRAME.assign(prediction=0), "target": "y", "model": PATH_CASES["window in rows"][0]}
    with pytest.raises(StreamolsError, match=message):
        fit_paths(**usual | keywords)
