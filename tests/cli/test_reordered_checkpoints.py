"""Release 0.2.0 wrote the checkpoints in v2/, each part of the way through. It sorted files as text, and read dates
in keys as text and Stata's years as times. Each resumes, and counts each row once."""

import os
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import statsmodels.formula.api as smf

from streamols import load
from streamols.cli import long_run, main

N = pd.Series(range(48))
ROWS = pd.DataFrame(
    {"month": N // 4 + 1, "day": N % 3, "year": N % 4, "race": N % 2, "x": N * 5 % 11, "y": N**2 % 7}
)


@pytest.fixture(autouse=True)
def _copied(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("v2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("months.zip") as archive:
        for month in range(1, 13):
            os.makedirs(f"months/month={month}")
            Path(f"months/month={month}/rows.csv").write_bytes(archive.read(f"{month}.csv"))
    for path in tmp_path.rglob("*.*"):
        os.utime(path, ns=(10**18, 10**18))


@pytest.mark.parametrize(
    ("name", "source", "formula"),
    [
        ("months", "months", "y~x+month"),
        ("days", "months", "y~x+C(day)"),
        ("stata", "stata", "y~x+C(year)+C(race)"),
    ],
)
def test_each_row_counts_once(name, source, formula, monkeypatch):
    command = ["fit", source, "--formula", formula, "--checkpoint", f"{name}.ols"]
    before = load(f"{name}.ols").nobs
    with monkeypatch.context() as patch:  # the order must outlast another stop
        batches = iter([False, source == "stata", False, True])
        patch.setattr(long_run.Stop, "is_due", lambda _: next(batches, False))
        main(command)
    assert 0 < before < load(f"{name}.ols").nobs < 48 + (source == "stata")
    assert main(command) == 0
    result, expected = load(f"{name}.ols").result(), smf.ols(formula.replace("+C(race)", ""), ROWS).fit()
    assert (result.nobs, result.df_resid) == (48, expected.df_resid)
    assert (result.params["x"], result.bse["x"]) == pytest.approx((expected.params["x"], expected.bse["x"]))


def test_an_archive_by_a_key_that_was_text():
    assert main(["fit", "months.zip", "--formula", "y~x", "--by", "day", "--checkpoint", "zip.ols"]) == 0
    groups = load("zip.ols")
    assert {key: groups[key].weights["x"] for key in groups} == pytest.approx(
        {f"2024-01-0{day + 1}": smf.ols("y ~ x", rows).fit().params["x"] for day, rows in ROWS.groupby("day")}
    )


def test_other_members_of_an_archive_are_refused(capsys):
    command = ["--formula", "y~x", "--checkpoint", "new.ols"]
    assert main(["fit", "months.zip/1*.csv", *command]) == 0
    assert main(["fit", "months.zip/2.csv", *command]) == 1
    assert "other members" in capsys.readouterr().err
