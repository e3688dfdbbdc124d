"""`regress` on one small frame makes no job, and gives what a job gives."""

import pickle
import random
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


def test_a_row_without_a_cluster_is_left_out_of_a_fit_with_frequency_weights():
    options = {"cluster": "loose", "weights": "w", "weighting": "frequency", "missing": "drop"}
    result, complete = (regress(rows, "y ~ x", **options) for rows in (ROWS, ROWS.dropna(subset="loose")))
    assert (result.nobs, result.dropped) == (ROWS.w[ROWS.loose.notna()].sum(), {"loose": 55})
    assert (result.params, result.bse) == (pytest.approx(complete.params), pytest.approx(complete.bse))


KINDS = [
    *ERRORS,
    *({"cov_type": name} for name in ("HC0", "HC2", "HC3", "cluster", "DK")),
    *({"cluster": key} for key in ("firm", "loose", "digits", "kind", "day", "region^year", "truth")),
    {"cluster": "region", "df": "clusters"},
    {"cluster": "firm", "cov_type": "CR3"},
    {"lags": "auto"},
    {"lags": 40},
    {"lags": 2, "time": "year"},
    {"lags": 1, "time": "t", "unit": "loose"},
    {"lags": 2, "time": "year", "cov_type": "DK"},
]
TERMS = "x", "gappy", "city", "C(kind)", "truth", "x:C(region)", "I(2 * x)", "log(w)", "C(loose)", "day"
READINGS = [
    lambda result: result.to_dict(),
    lambda result: (result.notes, result.dropped, result.n_singletons, result.cov_params()),
    lambda result: (result.resid, result.fittedvalues),
    lambda result: result.influential(3).to_dict(as_series=False),
    lambda result: result.refit(result.names[-1:]).to_dict(),
    lambda result: result.refit(cov_type="HC0").bse,
    lambda result: result.two_stage("x", "z2").to_dict(),
    lambda result: result.het_breuschpagan(),
    lambda result: result.wild_bootstrap("z2", reps=19),
    lambda result: result.effects("firm"),
    lambda result: np.asarray(result.predict_many(ROWS[1:5])),
]


def generated_call(seed):
    """Some rows, a formula and options."""
    draw = random.Random(seed)
    start, count = draw.randrange(300), draw.choice([1, 4, 30, 150, 300, 300])
    rows = ROWS[start : start + count].assign(zeros=lambda rows: rows.w - 1, gaps=lambda rows: rows.gappy**2)
    terms = ["z2", *draw.sample(TERMS, draw.randrange(4)), *draw.choice([[], [], [], ["0"]])]
    parts = draw.choice(["", "", "", "", " | firm", " | loose + year", " | city^region", " | d ~ z1"])
    formula = f"{draw.choice(['y', 'y', 'y', 'exp(v)', 'log(v)'])} ~ {' + '.join(terms)}{parts}"
    options = {
        "weights": draw.choice([None, None, "w", "zeros", "gaps"]),
        "weighting": draw.choice(["precision", "precision", "frequency"]),
        "missing": draw.choice(["drop", "drop", "drop", "raise"]),
    }
    return FRAMES[draw.choice(list(FRAMES))](rows), formula, options | draw.choice(KINDS)


def attempt(work, *arguments, **options):
    try:
        return work(*arguments, **options)
    except StreamolsError as error:
        return f"{type(error).__name__}: {error}"


def leaves(value):
    if isinstance(value, dict | list | tuple | np.ndarray):
        return [
            leaf for each in (value.items() if isinstance(value, dict) else value) for leaf in leaves(each)
        ]
    return [value]


def everything(seed):
    """All that the result says: at first, from a pickle, and after its frame has changed."""
    frame, formula, options = generated_call(seed)
    if isinstance(result := attempt(regress, frame, formula, **options), str):
        return [result]
    unread, unpickled = regress(frame, formula, **options), pickle.loads(pickle.dumps(result))
    found = [attempt(read, each) for each in (result, unpickled) for read in READINGS]
    if isinstance(frame, dict | pd.DataFrame):
        frame["z2"] = frame["x"]
    return leaves([found, [attempt(read, unread) for read in READINGS[:3]]])


@pytest.mark.parametrize("seed", range(150))
def test_a_generated_call_has_the_jobs_outcome(seed, monkeypatch, caplog):
    found, warnings = everything(seed), caplog.messages
    caplog.clear()
    monkeypatch.setattr(small_frames, "_MOST_ROWS", 0)
    for ours, jobs in zip(found, everything(seed), strict=True):
        is_close = isinstance(jobs, float) and ours == pytest.approx(jobs, rel=1e-9, abs=1e-11, nan_ok=True)
        assert ours == jobs or is_close, generated_call(seed)[1:]
    assert warnings == caplog.messages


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
