"""One key in two types never passes for two, whichever way the rows come."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from panels import panel
from reference import learned

from streamols import OLS, DataError, Grouped, StreamolsError, fit, regress

ROWS = panel(120)[["x", "y", "region"]]
MIDNIGHTS = pd.Timestamp("2026-03-01") + pd.to_timedelta(ROWS.region, "D")
KEYS = {
    "number": ROWS.region,
    "float": ROWS.region * 1.0,
    "digits": ROWS.region.astype(str),
    "date": MIDNIGHTS.dt.date,
    "time": MIDNIGHTS,
    "zoned": MIDNIGHTS.dt.tz_localize("UTC"),
    "iso": MIDNIGHTS.dt.strftime("%Y-%m-%d"),
}
TIMES = [("date", "time"), ("time", "zoned"), ("iso", "date"), ("time", "iso")]
REFUSED = pytest.raises(DataError, match=r"it has both .* give it one type")


@pytest.fixture(params=[("number", "digits"), ("digits", "float"), *TIMES], ids="-".join)
def halves(request):
    first, second = (ROWS.assign(k=KEYS[kind]) for kind in request.param)
    return first[:60], second[60:]


def test_as_clusters_and_effects(halves):
    with REFUSED:
        regress(list(halves), "y ~ x", cluster="k")
    with REFUSED:
        regress(list(halves), "y ~ x | k")
    for read in lambda groups: groups.within(), lambda groups: groups.pooled("cluster"):
        with REFUSED:
            read(sum(fit(half, "y", model=Grouped(OLS(["x"]), "k")) for half in halves))


@pytest.mark.parametrize(
    "model",
    [Grouped(OLS(["x"]), "k"), Grouped(OLS(["x"]), ["k", "region"]), OLS(terms="x | k")],
    ids=["key", "keys", "effect"],
)
def test_in_predictions(halves, model):
    model, query = learned(model.clone(), halves[0], halves[0].y), halves[1]
    with REFUSED:
        model.predict_many(query)
    with REFUSED:
        model.predict_one(query.to_dict("records")[0])


@pytest.mark.parametrize("kinds", TIMES, ids="-".join)
def test_groups_refuse_a_time_in_another_type_and_lose_nothing(kinds):
    first, second = (ROWS.assign(k=KEYS[kind]) for kind in kinds)
    groups = learned(Grouped(OLS(["x"]), "k"), first, ROWS.y)
    before = groups.to_bytes()
    with REFUSED:
        groups.learn_many(second, ROWS.y)
    assert groups.to_bytes() == before


def test_a_new_key_of_another_type_is_only_new():
    groups = learned(Grouped(OLS(["x"]), "k"), ROWS.assign(k=KEYS["date"]), ROWS.y)
    for key in "total", 7, dt.datetime(2026, 3, 1, 12):
        assert groups.predict_one({"k": key, "x": 0}) == pytest.approx(np.polyfit(ROWS.x, ROWS.y, 1)[1])


def test_files_with_dates_and_timestamps(tmp_path):
    for kind in "date", "time":
        ROWS.assign(k=KEYS[kind]).to_parquet(tmp_path / f"{kind}.parquet")
    assert regress(tmp_path, "y ~ x | k").bse == pytest.approx(regress([ROWS, ROWS], "y ~ x | region").bse)
    ROWS.assign(k=KEYS["zoned"]).to_parquet(tmp_path / "zoned.parquet")
    with pytest.raises(StreamolsError, match="with a zone in some, and without one in others"):
        regress(tmp_path, "y ~ x | k")


@pytest.mark.parametrize("odd", [1.0, 0.5])
def test_a_table_keeps_long_keys_apart_beside_a_float(odd):
    groups = learned(Grouped(OLS(), "k"), {"k": [2**60, 2**60 + 1, odd]}, [1, 2, 3])
    assert len(Grouped.from_table(groups.to_table())) == groups.results()["k"].n_unique() == 3
