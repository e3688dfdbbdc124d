"""The commands, against statsmodels and published tables."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from reference import shared_file

import streamols
from streamols.cli import main

SALES = Path(__file__).parents[1] / "examples" / "sales.csv"
DEFAULT = "revenue ~ price + ads + temperature"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def sales():
    return pd.read_csv(SALES, parse_dates=["date"])


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        try:
            actual = main(list(map(str, arguments)))
        except SystemExit as exit:
            actual = exit.code
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return run


@pytest.fixture
def as_json(run):
    return lambda *arguments: json.loads(run(*arguments, "--json").out, parse_constant=pytest.fail)


def assert_agrees(printed, reference):
    assert printed["nobs"] == reference.nobs
    for name in ("params", "bse"):
        assert printed[name] == pytest.approx(getattr(reference, name).to_dict(), rel=1e-9)


def test_the_default_fit_says_what_it_left_out(run, as_json, sales):
    output = run("fit", SALES, "--target", "revenue")
    assert "left out of the fit: 'date' (dates or times); 'store' (text)" in output.err
    assert "missing values: 3 (temperature: 3)" in output.out
    printed = as_json("fit", SALES, "--target", "revenue")
    assert_agrees(printed, smf.ols(DEFAULT, sales).fit())
    assert printed == streamols.fit(SALES, "revenue", missing="drop").result().to_dict()


@pytest.mark.parametrize(
    ("file", "options", "term", "estimate", "error", "sigma", "df"),
    [
        ("Advertising.csv", "--target Sales", "TV", "0.045765", "0.001395", 1.686, 196),
        ("Auto.csv", "--target mpg --features horsepower", "horsepower", "-0.157845", "0.006446", 4.906, 390),
        ("winequality-red.csv", "--target quality", "alcohol", "0.2762", "0.02648", 0.648, 1587),
    ],
)
def test_published_tables(as_json, file, options, term, estimate, error, sigma, df):
    printed = as_json("fit", shared_file("files", file), *options.split())
    for figure, published in ((printed["params"][term], estimate), (printed["bse"][term], error)):
        assert round(figure, len(published.partition(".")[2])) == float(published)
    assert (round(printed["sigma2"] ** 0.5, 3), printed["df_resid"]) == (sigma, df)


def test_weights_and_no_intercept(as_json, sales):
    options = "--target revenue --features price --weights ads --no-intercept"
    assert_agrees(
        as_json("fit", SALES, *options.split()),
        smf.wls("revenue ~ price - 1", sales, weights=sales.ads).fit(),
    )
    repeated = sales.loc[sales.index.repeat(sales.ads)]
    printed = as_json("fit", SALES, *options.split(), "--weighting", "frequency")
    assert_agrees(printed, smf.ols("revenue ~ price - 1", repeated).fit())


def test_undefined_figures_are_null(as_json):
    Path("one.csv").write_text("x,y\n1,2\n")
    printed = as_json("fit", "one.csv", "--target", "y")
    assert (printed["params"], printed["sigma2"]) == ({"Intercept": 2, "x": None}, None)


def test_daily_states_merge_show_and_predict(run, as_json, sales):
    sales[:100].to_csv("day1.csv")
    sales[100:][sales.columns[::-1]].to_parquet("day2.parquet")
    run("fit", "day1.csv", "--target", "revenue", "--save", "day1.ols")
    run("fit", "day2.parquet", "--target", "revenue", "--save", "day2.ols")
    reference = smf.ols(DEFAULT, sales).fit()
    assert_agrees(as_json("merge", "day*.ols", "--save", "total.ols"), reference)
    assert_agrees(as_json("show", "total.ols"), reference)

    new = sales[15:20].drop(columns="revenue").assign(store=["=1+1", "a", "b", "c", "d"])
    new.to_csv("new.csv", index=False)
    table = pd.read_csv(
        io.StringIO(run("predict", "total.ols", "new.csv", "--alpha", 0.1, "--keep", "store").out)
    )
    expected = reference.get_prediction(new.fillna(0)).summary_frame(alpha=0.1)
    expected.iloc[2] = np.nan  # its temperature is missing
    np.testing.assert_allclose(table[expected.columns], expected, rtol=1e-9)
    assert list(table.store) == ["'=1+1", "a", "b", "c", "d"]
    lines = run("predict", "total.ols", "new.csv", "--json").out.splitlines()
    assert [json.loads(line)["mean"] for line in lines][1:3] == [pytest.approx(table["mean"][1]), None]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("fit a.csv --target yy", 1, "a.csv has no column 'yy'; did you mean 'y'?"),
        ("fit a.csv --targt y", 2, "did you mean --target?"),
        ("fit a.csv", 2, "--target --formula is required"),
        ("fit b.csv --target y", 1, "no file matches 'b.csv'"),
        ("fit a.csv --target y --every 5", 2, "'5' is not a time such as"),
        ("fit a.csv --target y --l2 -1", 1, "l2 must be"),
        ("fit a.csv --target y --encoding rot13", 1, "not a text encoding"),
        ("fit a.csv --target y --save a.csv", 1, "is an input, and will not be overwritten"),
        ("fit a.csv --target y --save no/a.ols", 1, "its folder is missing"),
        ("fit a.csv --target y --checkpoint x.ols", 1, "a saved model, but not a checkpoint"),
        ("fit dirty.csv --target y", 1, "dirty.csv, row 3, column 'x': '-' is not a number"),
        ("fit dirty.csv --target y", 1, "use --na-values=-"),
        ("fit holes.csv --target y", 1, "all have missing cells (x: 1, y: 1)"),
        ("show a.csv", 1, "a.csv: this is not a streamols state"),
        ("show b.ols", 1, "b.ols: No such file"),
        ("show moments.ols", 1, "not a regression"),
        ("merge x.ols z.ols", 1, "x.ols and z.ols: cannot merge models that differ in features"),
        ("predict z.ols a.csv", 1, "a.csv has no column 'z'"),
    ],
)
def test_a_mistake_gets_one_line(run, command, status, message):
    Path("a.csv").write_text("x,y\n1,2\n2,5\n")
    Path("dirty.csv").write_text("x,y\n1,2\n-,5\n")
    Path("holes.csv").write_text("x,y\n1,\n,5\n")
    streamols.OLS(["x"]).save("x.ols")
    streamols.OLS(["z"]).save("z.ols")
    streamols.Moments().save("moments.ols")
    output = run(*command.split(), *["--quiet"], status=status)
    assert not output.out
    (line,) = output.err.splitlines()
    assert line.startswith("streamols: error: ")
    assert message in line


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "streamols", "fit", "--help"]
    environment = os.environ | {"PYTHONPATH": str(Path(streamols.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--checkpoint" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "numba", "polars", "river", "scipy"}
