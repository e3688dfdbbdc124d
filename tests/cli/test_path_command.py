"""`streamols path`, and the options of live models."""

import io

import numpy as np
import pandas as pd
import pytest
from statsmodels.regression.rolling import RollingOLS as TheirRollingOLS
from streams import stream

import streamols
from streamols import OLS, Grouped, RollingOLS
from streamols.io.files import streams


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 2000)
    rows = stream(300)
    rows.to_csv("rows.csv", index=False)
    return rows


def table(output):
    return pd.read_csv(io.StringIO(output.out), float_precision="round_trip")


def test_a_rolling_path_by_key_is_that_of_statsmodels(run, rows):
    rows = rows.dropna().reset_index(drop=True)
    rows.to_csv("whole.csv", index=False)
    options = "--target y --features a,b --by key --window 20 --min-periods 20 --bse --keep ts"
    printed = table(run("path", "whole.csv", *options.split()))
    assert printed[["key", "ts"]].equals(rows[["key", "ts"]])
    for _, own in rows.groupby("key"):
        theirs = TheirRollingOLS.from_formula("y ~ a + b", own, window=20).fit()
        assert printed["params.a"][own.index].to_numpy() == pytest.approx(
            theirs.params.a.to_numpy(), nan_ok=True
        )
        assert printed["bse.b"][own.index].to_numpy() == pytest.approx(theirs.bse.b.to_numpy(), nan_ok=True)


@pytest.mark.parametrize(
    ("options", "model", "delay"),
    [
        ("--delay 3 --l2 2 --prior a=1.5", OLS(["a", "b"], l2=2, prior={"a": 1.5}, missing="drop"), 3),
        ("--delay 10s --time ts --by key", Grouped(OLS(["a", "b"], missing="drop", time="ts"), "key"), "10s"),
        (
            "--window 1m --half-life 20s --time ts",
            RollingOLS("1m", ["a", "b"], half_life="20s", missing="drop", time="ts"),
            None,
        ),
    ],
)
def test_the_table_and_the_saved_model_are_those_of_learn_path(run, rows, options, model, delay):
    output = run(
        "path", "rows.csv", "--target", "y", "--features", "a,b", "--save", "m.ols", *options.split()
    )
    expected = model.learn_path(rows, rows.y, delay=delay).to_frame("pandas")
    np.testing.assert_allclose(table(output)[expected.columns], expected, rtol=1e-12)
    assert streamols.load("m.ols").nobs == pytest.approx(model.nobs)
    assert f"rows dropped: {model.n_dropped} (missing " in output.err


def test_mistakes_are_named(run, rows):
    rows.assign(g=np.where(rows.index < 290, rows.key, 7), prediction=0).to_csv("late.csv", index=False)
    for options, words in [
        (["--formula", "y ~ C(g)"], "begun without a column for C(g)[T.7]"),
        (["--target", "y", "--delay", "1h"], "needs --time"),
        (["--formula", "y ~ a", "--keep", "prediction"], "cannot keep 'prediction'"),
    ]:
        assert words in run("path", "late.csv", *options, status=1).err
    assert len(table(run("path", "late.csv", "--formula", "y ~ I(1 * (g == 1)) + I(1 * (g == 7))"))) == len(
        rows
    )


def test_an_input_that_was_taken_back_may_be_added_again(run, rows):
    rows[:100].to_csv("day.csv", index=False)
    for name in ("rows", "day"):
        run("fit", f"{name}.csv", "--formula", "y ~ a", "--save", f"{name}.ols")
    rest, day = streamols.load("rows.ols"), streamols.load("day.ols")
    assert (rest + day - day + day).nobs == rest.nobs + day.nobs
