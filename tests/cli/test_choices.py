"""The options that choose a fit and its errors give what the library does, by either route, and are remembered."""

import io
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from panels import panel

import streamols
from streamols import regress

ROWS = panel()


@pytest.fixture
def printed(run):
    ROWS.to_csv("rows.csv", index=False)
    return lambda command: json.loads(run(*shlex.split(command), "--json").out)


def assert_same(content, result):
    for figure in ("params", "bse"):
        assert content[figure] == pytest.approx(getattr(result, figure), rel=1e-9)
    assert (content["cov_type"], content["nobs"]) == (result.cov_type, result.nobs)


@pytest.mark.parametrize("saving", ["", "--save m.ols"])
@pytest.mark.parametrize("formula", ["y ~ x + d", "y ~ x + C(city)", "y ~ x | d ~ z1 + z2"])
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--cov HC1", {"cov_type": "HC1"}),
        ("--cov HC3 --weights w", {"cov_type": "HC3", "weights": "w"}),
        ("--cluster firm --where 'year > 2002'", {"cluster": "firm", "where": "year > 2002"}),
        ("--cluster firm,region^year", {"cluster": ["firm", "region^year"]}),
        ("--lags 4", {"lags": 4}),
        ("--cov DK --lags 2 --time year", {"cov_type": "DK", "lags": 2, "time": "year"}),
    ],
)
def test_errors(printed, formula, options, settings, saving):
    assert_same(
        printed(f"fit rows.csv --formula '{formula}' {options} {saving}"), regress(ROWS, formula, **settings)
    )


@pytest.mark.parametrize("options", ["--formula 'y ~ x' --cluster firm", "--formula 'y ~ x | d ~ z1'"])
def test_a_saved_model_shows_and_predicts_the_fit_that_was_printed(printed, run, options):
    content = printed(f"fit rows.csv {options} --save m.ols")
    assert printed("show m.ols") == content
    ROWS[list(content["params"])[1:]].to_csv("new.csv", index=False)
    expected = ROWS.assign(Intercept=1)[list(content["params"])] @ pd.Series(content["params"])
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(run("predict", "m.ols", "new.csv").out))["mean"], expected
    )


def test_a_clustered_fit_for_each_key(printed, run):
    content = printed("fit rows.csv --formula 'y ~ x' --by region --cluster year --save m.ols")
    assert len(content["groups"]) == 5
    predicted = pd.read_csv(io.StringIO(run("predict", "m.ols", "rows.csv").out))
    for group in content["groups"]:
        own = ROWS[ROWS.region == group["key"]["region"]]
        assert_same(group, expected := regress(own, "y ~ x", cluster="year"))
        np.testing.assert_allclose(predicted.loc[own.index], expected.predict_interval_many(own), rtol=1e-9)
    assert printed("show m.ols --cluster year") == content
    assert_same(printed("show m.ols --pooled --cluster year"), regress(ROWS, "y ~ x", cluster="year"))
    assert len(printed("show m.ols --by region,year")["groups"]) == ROWS.groupby(["region", "year"]).ngroups
    assert run("show", "m.ols", "--csv").out.startswith("region,term,params")


def test_several_targets(printed, run):
    contents = printed("fit rows.csv --formula 'y + v ~ x + C(city)' --cov HC2 --save m.ols")["targets"]
    for content, result in zip(
        contents, regress(ROWS, "y + v ~ x + C(city)", cov_type="HC2").values(), strict=True
    ):
        assert_same(content, result)
    assert run("show", "m.ols", "--csv").out.startswith("target,term,params")
    text = run("show", "m.ols", "--hide", "C(city)").out
    assert (text.count("Least squares fit of"), text.count("[T.b]")) == (2, 0)
    assert "several targets" in run("predict", "m.ols", "rows.csv", status=1).err


def test_influential_rows(printed, run):
    expected = regress("rows.csv", "y ~ x").influential(3)
    assert printed("fit rows.csv --formula 'y ~ x' --influential 3")["influential"] == expected.to_dicts()
    assert (
        "The most influential rows:" in run("fit", "rows.csv", "--formula", "y ~ x", "--influential", 3).out
    )


def test_the_lasso_and_its_cross_validation(printed, tmp_path):
    options, features = "--target y --features x,d,z1,t --standardize", ["x", "d", "z1", "t"]
    best = streamols.fit(ROWS, "y", features=features, folds=5).cross_validate(standardize=True).best
    content = printed(f"fit rows.csv {options} --folds 5 --plot search.png --save m.ols")
    assert content["params"] == pytest.approx(best.params)
    assert (tmp_path / "search.png").stat().st_size > 5000
    assert printed("show m.ols") == content
    assert printed(f"fit rows.csv {options} --l1 {best.l1}")["params"] == pytest.approx(best.params)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--cov HC3 --by region --pooled", "needs a second pass"),
        ("--cov HC3 --window 9", "needs a second pass"),
        ("--influential 3 --every 1s", "needs a second pass"),
        ("--cov DK --lags 2", "--time year"),
        ("--folds 5 --cov HC1", "--folds chooses --l1"),
        ("--folds 5 --by region", "takes no folds"),
        ("--lags 2 --cluster firm", "--cov HAC"),
        ("--cov HAC", "--lags 4"),
    ],
)
def test_what_cannot_be_had_is_refused(printed, run, options, words):
    assert (
        words
        in run(
            "fit",
            "rows.csv",
            "--formula",
            "y ~ x",
            *options.split(),
            status=2 if "HAC" in options + words else 1,
        ).err
    )


@pytest.mark.parametrize("route", ["", "--save m.ols", "--checkpoint m.ols"])
@pytest.mark.parametrize("errors", ["", "--cluster firm", "--cluster city,year", "--cov HC1"])
@pytest.mark.parametrize("effects", ["firm", "firm,year", "firm,region^year"])
def test_fixed_effects(printed, run, effects, errors, route):
    settings = (
        {"cluster": errors.split()[1].split(",")} if "cluster" in errors else {"cov_type": errors[6:] or None}
    )
    formula = f"y ~ x + d | {effects.replace(',', ' + ')}"
    expected = regress(ROWS, formula, **settings)
    for model in f"--target y --features x,d --fixed-effects {effects}", f"--formula '{formula}'":
        assert_same(printed(f"fit rows.csv {model} {errors} {route}"), expected)
        if route:
            predicted = pd.read_csv(io.StringIO(run("predict", "m.ols", "rows.csv").out))
            np.testing.assert_allclose(predicted["mean"], expected.fittedvalues, atol=1e-9)
            Path("m.ols").unlink()


@pytest.mark.parametrize(
    "options", ["--formula 'y ~ x | year'", "--formula 'y ~ x' --fixed-effects year --cluster firm"]
)
def test_fixed_effects_for_each_key(printed, run, options):
    groups = printed(f"fit rows.csv --by region {options} --save m.ols")["groups"]
    predicted = pd.read_csv(io.StringIO(run("predict", "m.ols", "rows.csv").out))["mean"]
    for group in groups:
        own = ROWS[ROWS.region == group["key"]["region"]]
        assert_same(
            group, expected := regress(own, "y ~ x | year", cluster="firm" if "cluster" in options else None)
        )
        np.testing.assert_allclose(predicted[own.index], expected.fittedvalues, atol=1e-9)


def test_one_option_changes_only_its_part_of_a_remembered_fit(printed):
    printed("fit rows.csv --formula 'y ~ x' --fixed-effects firm --cluster year --save m.ols")
    assert_same(printed("show m.ols --cluster firm"), regress(ROWS, "y ~ x | firm", cluster="firm"))
    assert_same(printed("show m.ols --fixed-effects year"), regress(ROWS, "y ~ x | year", cluster="year"))
    assert_same(printed("show m.ols --pooled"), regress(ROWS, "y ~ x"))


@pytest.mark.usefixtures("printed")
def test_saving_replaces_no_data(run):
    Path("other.csv").write_text("x,y\n1,2\n")
    assert (
        "is not a saved model" in run("fit", "--save", "other.csv", "rows.csv", "--target", "y", status=1).err
    )
    assert Path("other.csv").read_text() == "x,y\n1,2\n"


def test_an_empty_shard_is_left_out_and_a_shard_is_taken_back_only_once(printed):
    Path("none.jsonl").touch()
    ROWS[:50].to_csv("few.csv", index=False)
    assert printed("fit rows.csv none.jsonl --formula 'y ~ x' --save a.ols")["nobs"] == 600
    printed("fit few.csv --formula 'y ~ x' --save b.ols")
    total, part = streamols.load("a.ols"), streamols.load("b.ols")
    assert (total + part - part + part - part).nobs == 600
    with pytest.raises(streamols.MergeError, match="taken back already"):
        total + part - part - part
