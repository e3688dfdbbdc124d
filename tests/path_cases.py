"""What the tests of `fit_paths` on Dask and Spark share."""

import numpy as np
import pandas as pd

from streamols import OLS, DecayingOLS, Grouped, ResidualDrift, RollingOLS


def ticks(n=900):
    """Rows in no order, with times that tie, gaps in values, labels and keys, and keys that no float can hold."""
    rng = np.random.default_rng(5)
    rows = pd.DataFrame({"row": np.arange(n), "x": rng.normal(size=n), "w": rng.uniform(0.5, 2, n)})
    rows["user"] = pd.array(2**60 + rng.integers(0, 25, n), "Int64")
    rows["city"], rows["kind"] = rng.choice(["Oslo", "Lima", "Kyiv"], n), rng.choice(list("abcd"), n)
    rows["at"] = pd.to_datetime(1.8e9 + rng.integers(0, n // 3, n), unit="s", utc=True).as_unit("us")
    rows["y"] = rows.x * (rows.user % 7).astype(float) + (rows.kind == "b") + rng.normal(size=n)
    rows.loc[::97, "y"] = 1e3
    rows.loc[::41, "x"], rows.loc[5::67, "y"], rows.loc[9::200, "user"] = np.nan, np.nan, None
    return rows


SETTINGS = {"time": "at", "missing": "drop"}
# A blank fleet, the name of the weights, and the options of `learn_path`.
PATH_CASES = {
    "window in rows": (
        Grouped(RollingOLS(12, ["x"], **SETTINGS), "user"),
        "w",
        {"bse": True, "residuals": True},
    ),
    "delayed decay": (Grouped(DecayingOLS("1m", ["x"], **SETTINGS), ["city", "user"]), None, {"delay": "9s"}),
    "outliers": (
        Grouped(DecayingOLS(30, ["x"], outliers="drop", drift=ResidualDrift(100), **SETTINGS), "city"),
        None,
        {"scores": True, "statistics": True},
    ),
    "category": (Grouped(OLS(terms="x + C(kind)", **SETTINGS), "user"), None, {"bse": True}),
}


def single_path(fleet, rows, weights=None, **options):
    """`learn_path` in order of time, by the column "row"."""
    rows = rows.sort_values("at", kind="stable").set_index("row")
    return fleet.learn_path(rows, rows.y, weights and rows[weights], **options).to_frame("pandas")


def assert_same_path(table, expected):
    """`table` is what `fit_paths` gave with keep=["row"], in pandas."""
    table = table.set_index("row").sort_index()
    fields = [name for name in table if name in expected]
    assert {"params.x", "sigma2", "prediction"} <= set(fields)
    assert all(table[flag].any() for flag in ("outlier", "drift") if flag in table)
    assert table.prediction.notna().mean() > 0.3
    pd.testing.assert_frame_equal(table[fields], expected[fields].sort_index(), rtol=1e-11, atol=1e-13)
