"""What a result keeps of its rows, and what it can still ask of them."""

import copy
import json
import pickle

import numpy as np
import pytest
from panels import panel, source_of
from reference import learned

from streamols import OLS, Grouped, StreamolsError, fit, regress
from streamols.covariance import sums
from streamols.covariance.kinds import covariance_of
from streamols.covariance.sums import RowProducts
from streamols.data.formulas.formula import Plan
from streamols.fitting.readout import export_meats, planned, restore_meats
from streamols.inference.result import Result
from streamols.models.regressor import give_rows, regression_of

ROWS = panel().assign(secret="unused text", owner=lambda rows: rows.firm.map("owner {}".format))


@pytest.mark.parametrize("errors", [{}, {"cov_type": "HC1"}, {"cluster": "owner"}])
@pytest.mark.parametrize(
    "formula", ["y ~ x + log(w)", "y ~ 0 + C(city) + x", "y ~ x | year", "y ~ x | d + v ~ z1 + z2 + t"]
)
def test_a_pickled_result_works_and_holds_no_rows(formula, errors):
    result = regress(ROWS, formula, **errors)
    saved = [pickle.dumps(result)]
    summary, residuals = result.summary(), result.resid
    for data in *saved, pickle.dumps(result):
        for text in b"unused text", b"owner 1", ROWS.x[300].tobytes(), residuals[300].tobytes():
            assert text not in data
        again = pickle.loads(data)
        assert (again.summary(), again.to_dict()) == (summary, result.to_dict())
        np.testing.assert_array_equal(again.predict_many(ROWS), result.predict_many(ROWS))
        with pytest.raises(StreamolsError, match="needs a second pass"):
            _ = again.resid
    np.testing.assert_array_equal(copy.deepcopy(result).resid, residuals)


def test_a_pickled_fit_of_groups_holds_none_of_their_states():
    result = learned(Grouped(OLS(["x"]), "t"), ROWS, ROWS.y).pooled("cluster")  # each group is one row
    assert ROWS.x[300].tobytes() not in (data := pickle.dumps(result))
    assert pickle.loads(data).summary() == result.summary()


def test_a_summary_outlives_its_file(tmp_path):
    ROWS.to_parquet(path := tmp_path / "rows.parquet")
    result = regress(path, "y ~ x | d ~ z1 + z2", cluster="firm")
    path.unlink()
    assert result.summary() == regress(ROWS, "y ~ x | d ~ z1 + z2", cluster="firm").summary()


def test_what_a_pass_gathered_can_be_saved():
    plan, covariance = Plan("y + v ~ x | year | d ~ z1 + z2"), covariance_of(cluster="firm+region")
    model = fit(ROWS, formula=plan.learned)
    give_rows({(): (whole := regression_of(model, covariance))}, model, ROWS)
    results = list(map(Result, fits := planned(whole, plan)))
    meats = json.loads(json.dumps(export_meats(fits), allow_nan=False))
    restore_meats(fits := planned(regression_of(model, covariance), plan), meats)
    for ours, theirs in zip(map(Result, fits), results, strict=True):
        assert ours.summary() == theirs.summary()
    assert "35 and 5 clusters" in ours.summary()
    with pytest.raises(StreamolsError, match="not those of this fit"):
        restore_meats(fits, meats[1:])


@pytest.mark.parametrize("kind", ["pandas", "files", "dask"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("formula", ["y ~ x + d + C(city)", "y ~ 0 + x + d"])
def test_assumptions_are_checked_in_a_second_pass(kind, weights, formula, tmp_path):
    rows = ROWS.assign(x=ROWS.x.mask(ROWS.t % 40 == 0))
    ours = regress(source_of(kind, rows, tmp_path), formula, weights=weights, missing="drop")
    theirs = fit(
        rows, formula=formula, weights=weights, missing="drop", model=OLS(fourth_moments=True)
    ).result()
    for test in "het_breuschpagan", "het_white", "jarque_bera", "linear_reset":
        assert getattr(ours, test)() == pytest.approx(getattr(theirs, test)(), rel=1e-9)
    assert ours.assumptions() == theirs.assumptions()
    linearity, *others = ours.assumptions().values()
    assert "RESET" in linearity.evidence
    assert None not in [finding.holds for finding in others]


def test_assumptions_say_that_effects_have_no_tests_of_residuals():
    finding = regress(ROWS, "y ~ x | firm").assumptions()["normality"]
    assert (finding.holds, "not available with fixed effects" in finding.evidence) == (None, True)


def test_unequal_variances_do_not_pass_for_a_curve():
    def verdict(x, curve):
        model = OLS(fourth_moments=True)
        model.learn_many({"x": x}, x + curve * x * x + np.abs(x) * rng.normal(size=len(x)))
        return model.result().assumptions()["linearity"].holds

    rng = np.random.default_rng(0)
    for draw in rng.normal, rng.lognormal:
        assert np.mean([verdict(draw(size=300), 0) is False for _ in range(40)]) <= 0.05
    assert [verdict(rng.normal(size=300), 1) for _ in range(10)] == [False] * 10


def test_gaps_in_a_series_are_noted():
    assert "clos" not in regress(ROWS, "y ~ x", lags=2, time="t").summary()
    assert (
        "Gaps in t: 5. They close up" in regress(ROWS[ROWS.t % 100 > 0], "y ~ x", lags=2, time="t").summary()
    )
    assert (
        "closes up"
        in regress(ROWS.assign(x=ROWS.x.mask(ROWS.t == 9)), "y ~ x", lags=2, missing="drop").summary()
    )


def test_columns_far_from_collinear_are_only_centred(monkeypatch):
    def is_centred(formula):
        solution = regress(ROWS, formula)._fit.solution
        return not np.array_equal(RowProducts(solution, 0).whitening, np.eye(4))

    assert not is_centred("y ~ x + z1 + z2")  # for so few rows
    monkeypatch.setattr(sums, "_WORTH_CENTRING", 0)
    assert is_centred("y ~ x + z1 + z2")
    assert not is_centred("y ~ x + z1 + I(x + z2 / 100)")
