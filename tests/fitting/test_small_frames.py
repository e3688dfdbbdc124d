"""`regress` on one small frame makes no job, and gives what a job gives."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from panels import panel

import streamols
from streamols import StreamolsError, regress
from streamols.fitting import api, small_frames

ROWS = panel().assign(
    gappy=lambda rows: rows.z1.mask(rows.t % 9 == 0),
    loose=lambda rows: rows.firm.mask(rows.t % 11 == 0),
    digits=lambda rows: rows.firm.astype(str),
    objects=lambda rows: rows.firm.astype(str).astype(object),
    kind=lambda rows: pd.Categorical(rows.city, sorted(set(rows.city), reverse=True)),
    truth=lambda rows: rows.z2 > 0,
    day=lambda rows: pd.to_datetime(rows.t, unit="D"),
    huge=lambda rows: rows.x.mask(rows.t == 5, np.inf),
    filled=lambda rows: rows.x.mask(rows.t == 5, 1e37),
    filled_too=lambda rows: rows.z1.mask(rows.t == 5, 1e37),
    twins=lambda rows: rows.firm.astype(object).mask(rows.t == 5, "3"),
)
FRAMES = {
    "pandas": lambda rows: rows,
    "polars": lambda rows: pl.from_pandas(rows.drop(columns="twins")),
    "pyarrow": lambda rows: pa.table(rows.drop(columns="twins")),
    "dict": lambda rows: rows.to_dict("list"),
}
ERRORS = [{}, {"cov_type": "HC1"}, {"cluster": ["firm", "year"]}, {"lags": 3}, {"lags": 2, "time": "day"}]


def outcome(*arguments, **options):
    try:
        result = regress(*arguments, **options)
    except StreamolsError as error:
        return type(error), str(error)
    return result.summary(), result.dropped, np.nansum(result.resid**2).round(6)


def by_a_job(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patched:
        patched.setattr(small_frames, "_MOST_ROWS", 0)
        return outcome(*arguments, **options)


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("errors", ERRORS, ids=str)
@pytest.mark.parametrize(
    "formula", ["y ~ x + gappy", "log(w) ~ 0 + C(kind) + truth", "y ~ x + gappy | loose + region"]
)
def test_no_job_is_made(formula, errors, library, monkeypatch):
    frame, options = FRAMES[library](ROWS), {"weights": "w", "missing": "drop", **errors}
    expected = by_a_job(monkeypatch, frame, formula, **options)
    monkeypatch.setattr(api, "Job", None)
    assert outcome(frame, formula, **options) == expected


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_odd_input_has_the_jobs_outcome(library, missing, monkeypatch):
    frame = FRAMES[library](ROWS)
    columns = "gappy", "digits", "objects", "kind", "truth", "day", "huge", "twins", "city", "absent", "y"
    calls = [(f"y ~ x + {name}", {}) for name in (*columns, "filled + filled_too", "C(city, Treatment('?'))")]
    calls += [(f"{name} ~ x", {}) for name in columns] + [("log(w) ~ log(w)", {})]
    calls += [("y ~ x", {option: name}) for name in (*columns, "loose") for option in ("cluster", "weights")]
    calls += [("y ~ x", {"weights": ROWS.w}), ("y ~ C(t)", {"max_features": 9}), ("y ~ x | t", {"lags": 2})]
    for formula, options in calls:
        expected = by_a_job(monkeypatch, frame, formula, missing=missing, **options)
        assert outcome(frame, formula, missing=missing, **options) == expected, (formula, options)


def test_a_clustered_fit_takes_few_calls_in_few_files():
    rows, package, files = ROWS[["y", "x", "z1", "z2", "firm"]], Path(streamols.__file__).parent, []
    regress(rows, "y ~ x + z1 + z2", cluster="firm")
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        regress(rows, "y ~ x + z1 + z2", cluster="firm").bse  # noqa: B018
    finally:
        sys.setprofile(None)
    assert len(files) <= 2000
    assert len({name for name in files if Path(name).is_relative_to(package)}) <= 35
