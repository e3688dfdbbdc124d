"""Instruments and several targets in one formula."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from panels import panel

from streamols import StreamolsError, regress
from streamols.io import rereading

ROWS = panel().assign(won=lambda rows: rows.v > 0)


@pytest.fixture
def passes(monkeypatch):
    """An entry for each second pass."""
    made, read = [], rereading.scan_chosen
    monkeypatch.setattr(rereading, "scan_chosen", lambda *arguments: made.append(1) or read(*arguments))
    return made


def test_several_targets_take_one_second_pass(passes):
    results = regress(ROWS, "y + log(w) + won ~ x + C(city)", cluster="firm")
    assert list(results) == ["y", "log(w)", "won"]
    for (target, result), y in zip(results.items(), ["y", "np.log(w)", "I(won * 1)"], strict=True):
        theirs = smf.ols(f"{y} ~ x + C(city)", ROWS).fit(cov_type="cluster", cov_kwds={"groups": ROWS.firm})
        assert result.target == target
        assert result.params == pytest.approx(dict(theirs.params), rel=1e-10)
        assert result.bse == pytest.approx(dict(theirs.bse), rel=1e-10)
        assert result.predict_many(ROWS[["x", "city"]]).to_numpy() == pytest.approx(
            theirs.fittedvalues.to_numpy()
        )
    assert len(passes) == 1


def test_a_target_keeps_the_rows_that_only_another_lacks():
    rows = ROWS.assign(v=ROWS.v.mask(ROWS.t < 50), y=ROWS.y.mask(ROWS.t > 589))
    results = regress(rows, "y + v + w ~ x | d ~ z1", missing="drop", cov_type="HC1")
    assert [result.nobs for result in results.values()] == [590, 550, 600]


def test_instruments_and_the_tests_of_their_agreement(passes):
    X, Z = (np.column_stack([np.ones(len(ROWS)), ROWS[names]]) for names in (["x", "d"], ["x", "z1", "z2"]))
    y, projected = ROWS.y.to_numpy(), Z @ np.linalg.lstsq(Z, X)[0]
    params = np.linalg.lstsq(projected, y)[0]
    e, bread = y - X @ params, np.linalg.inv(projected.T @ projected)
    result = regress(ROWS, "y ~ x | d ~ z1 + z2 + x", cov_type="HC0")
    assert "Over-identification" in result.summary()
    assert len(passes) == 1
    assert list(result.params.values()) == pytest.approx(params, rel=1e-12)
    assert list(result.bse.values()) == pytest.approx(
        np.sqrt(np.diag(bread @ (projected.T * e**2) @ projected @ bread))
    )
    assert result.resid == pytest.approx(e, abs=1e-12)
    weighting = np.linalg.inv((Z.T * e**2) @ Z)
    efficient = np.linalg.solve(X.T @ Z @ weighting @ Z.T @ X, X.T @ Z @ weighting @ Z.T @ y)
    moments = Z.T @ (y - X @ efficient)
    assert result.sargan()[::2] == pytest.approx((moments @ weighting @ moments, 1), rel=1e-9)
    explained = Z @ np.linalg.lstsq(Z, e)[0]
    classical = regress(iter([ROWS]), "y ~ x | d ~ z1 + z2").sargan()
    assert classical.statistic == pytest.approx(len(e) * (explained @ explained) / (e @ e), rel=1e-9)
    with pytest.raises(StreamolsError, match="more instruments"):
        regress(ROWS, "y ~ 1 | d ~ z1").sargan()


def test_a_category_as_instruments_and_no_intercept():
    result = regress(ROWS, "y ~ 0 + x | d ~ C(city) + z1")
    assert result.names == ["x", "d"]
    assert result.sargan().df == 7


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ d ~ z1", "must be like"),
        ("y | v ~ x", "must be like"),
        ("y ~ x | d ~ z1 | firm", "must be like"),
        ("y + x ~ x", "'x' in two roles"),
        ("y ~ d | d ~ z1", "'d' in two roles"),
        ("y ~ x | d + v ~ z1", "at least as many instruments"),
        ("y ~ x | d + v ~ x + z1", "at least as many instruments"),
        ("y ~ x | 1 ~ z1", "names no endogenous"),
        ("y + C(city) ~ x", "must be one number"),
        (None, "must be text"),
    ],
)
def test_formulas_that_make_no_sense(formula, words):
    with pytest.raises(StreamolsError, match=words):
        regress(ROWS, formula)
