"""One random table with awkward keys, times and text, in every format: each job gives the frame's result."""

import datetime as dt
import os
import random
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import streamols
from streamols import OLS, Grouped, RollingOLS, StreamolsError
from streamols.io.files import streams

fit, regress = partial(streamols.fit, missing="drop"), partial(streamols.regress, missing="drop")
TRIALS, ROWS = int(os.environ.get("FUZZ_TRIALS", 100)) // 10, 48
MIDNIGHT, BERLIN = dt.datetime(2024, 10, 27), ZoneInfo("Europe/Berlin")
HOURS = [MIDNIGHT + dt.timedelta(hours=hours) for hours in (0, 1, 2.5, 24, 48.001)]
LEVELS = ["lo", "mid", "hi"]
# Each kind of key, with a condition on it.
KEYS = {
    "whole": (pl.Series([7, 10, -1, 2015]), "k >= 10"),
    "whole floats": (pl.Series([0.0, 1.0, 10.0, 2999.0]), "k in (1, 10, 0)"),
    "fractions": (pl.Series([0.25, 0.5, 1.0, 0.1]), "k between 0.1 and 0.5"),
    "32-bit fractions": (pl.Series([0.1, 0.2, 0.3, 0.5], dtype=pl.Float32), "k > 0.15"),
    "small fractions": (pl.Series([1e-5, 1e-7, 1e-4, 0.01]), "k < 0.001"),
    "text that holds times": (pl.Series([time.isoformat() for time in HOURS[:4]]), "k >= '2024-10-27 01:00'"),
    "ordered categories": (pl.Series(LEVELS, dtype=pl.Enum(LEVELS)), "k >= 'mid'"),
    "truths": (pl.Series([True, False]), "k"),
    "postcodes": (pl.Series(["10001", "1234", "01234", "00501"]), "k in ('01234', '10001')"),
    "digits and words": (pl.Series(["1", "2", "30", "other"]), "k <> '2'"),
    "versions": (pl.Series(["3.1", "3.0", "3.10", "1.2.3"]), "k <> '3.10'"),
    "text": (pl.Series(["a,b", 'a "b"', "Zürich", "a/b=c"]), "k like 'a%'"),
    "dates": (
        pl.Series([MIDNIGHT.date() + dt.timedelta(days=days) for days in range(4)]),
        "k > '2024-10-27'",
    ),
    "times": (pl.Series(HOURS), "k < date '2024-10-28'"),
    "zoned times": (
        pl.Series(HOURS).dt.replace_time_zone("UTC").dt.convert_time_zone(BERLIN.key),
        "k < '2024-10-27 02:30+01:00'",
    ),
}


def make_table(rng, keys, is_zoned):
    """The first keys fill the first rows, so that a reader may take the column for another kind."""
    noise = np.random.default_rng(rng.randrange(2**32)).normal(size=(2, ROWS)).round(6)
    picks = [rng.randrange(2 if row < ROWS // 2 else len(keys)) for row in range(ROWS)]
    step = dt.timedelta(minutes=rng.choice([20, 60, 1440]))
    times = pl.Series([MIDNIGHT + step * (row - 9) for row in range(ROWS)])
    times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(BERLIN.key) if is_zoned else times
    y = (noise[0] + noise[1].cumsum() + picks).round(6)
    gaps = rng.sample(range(ROWS), rng.choice([0, 3]))
    return pl.DataFrame(
        {"k": keys.gather(picks).scatter(gaps, None), "t": times, "x": noise[0], "y": y}
    ), step


def hive(frame, path):
    path.mkdir()
    frame.to_pandas().to_parquet(path, partition_cols=["k"], index=False)


def stata(frame, path):
    dates = {
        name: "td" if dtype == pl.Date else "tc"
        for name, dtype in frame.schema.items()
        if dtype.is_temporal()
    }
    frame.cast({pl.Boolean: pl.Int8}).to_pandas().to_stata(
        path, write_index=False, version=118, convert_dates=dates
    )


WRITERS = {
    "CSV by polars": pl.DataFrame.write_csv,
    "CSV by pandas": lambda frame, path: frame.to_pandas().to_csv(path, index=False),
    "JSON Lines": pl.DataFrame.write_ndjson,
    "Parquet": pl.DataFrame.write_parquet,
    "Arrow": pl.DataFrame.write_ipc,
    "Parquet by pandas": lambda frame, path: frame.to_pandas().to_parquet(path),
    "Feather by pandas": lambda frame, path: frame.to_pandas().to_feather(path),
    "Hive by polars": lambda frame, path: frame.write_parquet(path, partition_by="k"),
    "Hive by pandas": hive,
    "xlsx": lambda frame, path: frame.to_pandas().to_excel(path.with_suffix(".xlsx"), index=False),
    "Stata": stata,
}


def figures(result):
    return [result.nobs, result.df_resid, result.params["x"], result.bse["x"]]


def by_key(source):
    groups = fit(source, "y", model=Grouped(OLS(["x"]), by="k"))
    return np.ravel(sorted((groups[key].nobs, groups[key].intercept) for key in groups)).tolist()


def jobs(condition, step):
    return {
        "effects": lambda source: figures(regress(source, "y ~ x | k")),
        "categories": lambda source: figures(regress(source, "y ~ x + C(k)")),
        "clusters": lambda source: figures(regress(source, "y ~ x", cluster="k")),
        "by": by_key,
        "window": lambda source: (
            figures(fit(source, "y", model=RollingOLS(step * 60, features=["x"]), time="t").result())
            + figures(fit(source, "y", model=RollingOLS(step * 30, features=["x"]), time="t").result())
        ),
        "Newey-West": lambda source: figures(regress(source, "y ~ x", lags=3, time="t")),
        "where": lambda source: figures(regress(source, "y ~ x", where=f"{condition} and t >= '2024-10-27'")),
    }


def is_ambiguous(kind, forms, error):
    """Text keeps too few of a 32-bit float's digits to match it. Stata has no truths, so its 1 may not be true."""
    return (kind == "32-bit fractions" and len(forms) > 1 and "32-bit" in error) or (
        kind == "truths" and "Stata" in forms and "no condition" in error
    )


@pytest.mark.parametrize("seed", range(max(TRIALS, len(KEYS))))
@pytest.mark.sampled(3)
def test_every_job_gives_the_frames_result(tmp_path, monkeypatch, seed):
    rng, kind = random.Random(seed), list(KEYS)[seed % len(KEYS)]
    monkeypatch.setattr(streams, "CHUNK_BYTES", rng.choice([700, 1 << 20]))
    (keys, condition), is_zoned = KEYS[kind], rng.random() < 0.4
    frame, step = make_table(rng, keys, is_zoned)
    # Workbooks and Stata hold no zones.
    names = [
        name for name in WRITERS if name not in ("xlsx", "Stata") or not (is_zoned or kind == "zoned times")
    ]
    if kind == "32-bit fractions":  # pandas would write other numbers than these to a workbook
        names = [name for name in names if name != "xlsx"]
    if kind == "ordered categories":  # only these hold an order
        names = ["Parquet", "Arrow", "Parquet by pandas", "Feather by pandas"]
    expected = {name: (job, job(frame)) for name, job in jobs(condition, step).items()}
    wrong = []
    for forms in [rng.choice(names)], rng.sample(names, rng.choice([2, 3, 4])):
        (folder := tmp_path / str(len(forms))).mkdir()
        for number, form in enumerate(forms):
            WRITERS[form](
                frame.slice(number * ROWS // len(forms), ROWS // len(forms)), folder / f"part{9 + number}"
            )
        for name, (job, result) in expected.items():
            try:
                if (found := job(folder)) != pytest.approx(result, rel=1e-9, nan_ok=True):
                    wrong.append(f"{kind}, {forms}, {name}: {found} for {result}")
            except StreamolsError as error:
                if not is_ambiguous(kind, forms, str(error)):
                    wrong.append(f"{kind}, {forms}, {name}: {error}")
    assert not wrong, "\n".join(wrong)
