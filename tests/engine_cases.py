"""What the tests on Dask, Spark and Kafka share: data, models and the check for a missing engine."""

import datetime as dt
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import digits

import streamols


def require_engine(module, needs_java=False):
    """Skip the calling test file if its engine is absent, or fail if STREAMOLS_REQUIRE_ENGINES is 1."""
    java = shutil.which("java", path=str(Path(home, "bin")) if (home := os.getenv("JAVA_HOME")) else None)
    absent = module if find_spec(module) is None else "Java" if needs_java and not java else None
    if absent and os.getenv("STREAMOLS_REQUIRE_ENGINES") == "1":
        pytest.fail(f"{absent} is not installed, and STREAMOLS_REQUIRE_ENGINES is 1", pytrace=False)
    if absent:
        pytest.skip(f"{absent} is not installed", allow_module_level=True)


def readings(n=600):
    """Rows on which float64 moments fail. The cities come in blocks, so most partitions lack most of them."""
    rng = np.random.default_rng(7)
    stamp, x = 1.7e9 + np.arange(n), rng.lognormal(size=n)
    city = np.sort(rng.choice(["Oslo", "Lima", "Kyiv"], n))[::-1].copy()
    city[n // 2] = "Baku"
    return pd.DataFrame(
        {
            "stamp": stamp,
            "x": x,
            "count": rng.integers(0, 9, n),
            "city": city,
            "store": rng.integers(0, 4, n),
            "w": rng.uniform(0.5, 2, n),
            "y": 0.01 * (stamp - 1.7e9) + 3 * x + 5 * (city == "Oslo") + rng.normal(size=n) * x,
        }
    )


FEATURES = ["stamp", "x", "count"]
PLAIN = {"target": "y", "features": FEATURES}
MINUTES = dt.timedelta(minutes=3)
# Each case gives the keywords of `fit`, with a fresh model.
CASES = {
    "default features": lambda: {"target": "y"},
    "weights": lambda: PLAIN | {"weights": "w"},
    "formula": lambda: {"formula": "y ~ stamp + log(x) + C(city) + x:count"},
    "groups": lambda: PLAIN | {"model": streamols.Grouped(streamols.OLS(), by="store")},
    "text groups": lambda: PLAIN | {"model": streamols.Grouped(streamols.OLS(), by=["city", "store"])},
    "fourth moments": lambda: PLAIN | {"model": streamols.OLS(fourth_moments=True)},
    "time decay": lambda: PLAIN | {"model": streamols.DecayingOLS(MINUTES), "time": "stamp"},
    "time window": lambda: PLAIN | {"model": streamols.RollingOLS(MINUTES), "time": "stamp"},
}


def skewed():
    """Half the rows have one key. Some keys have a row or two, and some rows lack a value or a key."""
    rows, rng = readings(), np.random.default_rng(3)
    rows["user"] = np.where(rng.random(len(rows)) < 0.5, 2**60, rng.integers(0, 40, len(rows)) ** 2 // 30)
    rows["day"] = pd.to_datetime(rows.stamp // 200 * 200, unit="s", utc=True)
    rows.loc[::50, "x"], rows.loc[7, "city"] = np.nan, None
    return rows


def _by(by, model=None):
    return {"model": streamols.Grouped(model or streamols.OLS(), by), "missing": "drop"}


KEYED_CASES = {
    "skewed": lambda: PLAIN | _by("user") | {"weights": "w"},
    "two keys": lambda: PLAIN | _by(["city", "day"]) | {"where": "store > 0"},
    "formula": lambda: _by("store") | {"formula": "y ~ log(x) + C(city)"},
    "decay": lambda: PLAIN | _by("store", streamols.DecayingOLS(MINUTES, time="stamp")) | {"features": ["x"]},
    "window": lambda: PLAIN | _by("store", streamols.RollingOLS(MINUTES)) | {"time": "stamp"},
    "fourth moments": lambda: PLAIN | _by("store", streamols.OLS(fourth_moments=True)),
}


def assert_same_groups(table, case):
    """`table` is what `fit_groups` gave for `skewed()`, in pandas."""
    expected = streamols.fit(skewed(), **KEYED_CASES[case]())
    results, by = expected.results("pandas"), list(np.atleast_1d(expected.by))
    if "day" in by and table.day.dt.tz is None:  # Spark gives times in the session's zone
        table = table.assign(day=table.day.dt.tz_localize("UTC"))
    assert len(table.columns) >= len(by) + 7
    assert_same_fit(streamols.Grouped.from_table(table), expected)
    ours, theirs = (
        frame.sort_values(by, ignore_index=True) for frame in (table.drop(columns="state"), results)
    )
    pd.testing.assert_frame_equal(ours, theirs[ours.columns], check_dtype=False, rtol=1e-14, atol=0)


def figures(model):
    if hasattr(model, "by"):
        return {(key, name): value for key in model for name, value in figures(model[key]).items()}
    result = model.result(cov_type="HC1") if getattr(model, "fourth_moments", False) else model.result()
    errors = {("bse", name): value for name, value in result.bse.items()}
    every = result.params | errors | {"sigma2": result.sigma2, "nobs": result.nobs}
    return {name: value for name, value in every.items() if not np.isnan(value)}


def assert_same_fit(model, expected):
    ours, theirs = figures(model), figures(expected)
    assert ours.keys() == theirs.keys()
    assert digits([ours[name] for name in theirs], theirs.values()) >= 14


def with_days(data):
    """The rows with two columns of dates; and the same with those as text and as digits."""
    days = pd.date_range("2024-01-20", periods=len(data))
    spelt = data.assign(text=days.strftime("%d/%m/%Y"), digits=days.strftime("%Y%m%d").astype(int))
    return data.assign(text=days, digits=days), spelt
