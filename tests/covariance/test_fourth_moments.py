import json
import math
import pickle
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from inference_data import assert_agrees, close, sample, values
from reference import (
    B_X,
    B_Y,
    digits,
    exact_gram,
    exact_inverse,
    hard_case,
    learned,
    learned_by_row,
    rational,
)
from statsmodels.stats import diagnostic, stattools

from streamols import OLS, DataError, MergeError, StateError, StreamolsError, from_bytes
from streamols.store import storage

TESTS = ("het_breuschpagan", "het_white", "jarque_bera", "linear_reset")


def robust(**settings):
    return OLS(fourth_moments=True, **settings)


def figures(model):
    result = model.result("HC1")
    return [*result.bse.values(), *(getattr(result, test)()[0] for test in TESTS)]


def assert_tests_agree(ours, theirs, w=None):
    exog, with_ones = theirs.model.exog, sm.add_constant(theirs.model.exog)
    assert list(ours.het_breuschpagan()[:2]) == close(
        diagnostic.het_breuschpagan(theirs.wresid, with_ones)[:2]
    )
    assert list(ours.het_white()[:2]) == close(diagnostic.het_white(theirs.wresid, with_ones)[:2])
    assert list(ours.jarque_bera()) == close(stattools.jarque_bera(theirs.wresid))
    curved = sm.WLS(theirs.model.endog, np.c_[exog, theirs.fittedvalues**2], 1.0 if w is None else w).fit()
    assert list(ours.linear_reset()[:2]) == close([curved.tvalues[-1] ** 2, curved.pvalues[-1]])


@pytest.mark.parametrize("shift", [0, 1_700_000_000])
def test_the_small_case_in_shards(shift):
    model = learned(robust(), B_X[:3] + shift, B_Y[:3]) + learned(robust(), B_X[3:] + shift, B_Y[3:])
    variances = [model.result(cov_type).cov_params()[0][0] for cov_type in ("HC0", "HC1")]
    assert variances == close([26 / 625, 26 / 375], 1e-14)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_agrees_with_statsmodels_after_merges(intercept, weighted):
    X, y, w = sample(700)
    w = np.where((X.index >= 50) & weighted, w, 1.0)
    first = learned(robust(fit_intercept=intercept), X[:50], y[:50])
    rest = (
        learned(first.clone(), X[s][list("cab")], y[s], w[s] if weighted else None)
        for s in (slice(50, 52), slice(52, None))
    )
    model, theirs = sum(rest, first), sm.WLS(y, sm.add_constant(X) if intercept else X, w)
    for cov_type in ("HC0", "HC1"):
        assert_agrees(model.result(cov_type), theirs.fit(cov_type=cov_type, use_t=True))
    assert_tests_agree(model.result(), theirs.fit(), w)


def test_reset_is_statsmodels_own():
    X, y, _ = sample()
    expected = diagnostic.linear_reset(
        sm.OLS(y.to_numpy(), sm.add_constant(X.to_numpy())).fit(), 2, use_f=True
    )
    assert learned(robust(), X, y).result().linear_reset().fvalue == close(expected.fvalue)


def test_frequency_weights_are_repeated_rows():
    X, y, w = sample()
    counts = w.round().astype(int)
    rows = X.index.repeat(counts)
    model, theirs = (
        learned(robust(weighting="frequency"), X, y, counts),
        sm.OLS(y[rows], sm.add_constant(X.loc[rows])),
    )
    assert_agrees(model.result("HC1"), theirs.fit(cov_type="HC1", use_t=True))
    assert_tests_agree(model.result(), theirs.fit())


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_dummies_from_a_formula_with_levels_that_come_late():
    X, y, _ = sample(90)
    data, terms = X.assign(city=np.repeat(list("rqp"), 30), y=y), "a + I(a**2) + C(city)"
    model = learned(robust(terms=terms), data[:40], y[:40])
    for row in data[40:].to_dict("records"):
        model.learn_one(row, row["y"])
    theirs = smf.ols(f"y ~ {terms}", data)
    assert_agrees(model.result("HC1"), theirs.fit(cov_type="HC1", use_t=True))
    assert_tests_agree(model.result(), theirs.fit())
    assert model.result().het_white().df == 10


def test_new_features_dropped_rows_and_saving_midway():
    X, y, w = sample(2500)
    X.loc[:1499, "c"], w[::7] = 0.0, 0.0
    X.loc[3::11, "a"] = np.nan
    model = learned(robust(missing="drop"), X[:200][["a", "b"]], y[:200], w[:200])
    for i, row in enumerate(X[200:].to_dict("records"), 200):
        model.learn_one({name: value for name, value in row.items() if value}, y[i], w[i])
        if i in (1400, 2000):
            model = from_bytes(model.to_bytes())
    kept = X.a.notna() & (w > 0)
    theirs = sm.WLS(y[kept], sm.add_constant(X[kept]), w[kept])
    assert_agrees(pickle.loads(pickle.dumps(model.result("HC1"))), theirs.fit(cov_type="HC1", use_t=True))
    assert_tests_agree(model.result(), theirs.fit(), w[kept])


def test_many_features_and_many_rows():
    rng = np.random.default_rng(0)
    for rows, features in ((300, 50), (200_000, 4)):
        X = rng.normal(size=(rows, features))
        y = X[:, 0] * rng.normal(size=rows)
        model = learned(robust(), X[:100], y[:100]) + learned(robust(), X[100:], y[100:])
        assert values(model.result("HC1").bse) == close(sm.OLS(y, sm.add_constant(X)).fit().HC1_se)


@cache
def exact_figures(case):
    """`figures` in rational arithmetic."""
    X, y = (part[:60] for part in hard_case(case))
    design, n = rational(np.c_[np.ones(len(y)), X]), len(y)

    def residual(columns, target):
        return target - columns @ (exact_inverse(columns.T @ columns) @ (columns.T @ target))

    def koenker(columns):
        return n * (1 - sum(residual(columns, e**2) ** 2) / sum((e**2 - sum(e**2) / n) ** 2))

    e, df = residual(design, rational(y)), n - design.shape[1]
    solver = exact_inverse(exact_gram(np.c_[np.ones(n), X])) @ design.T
    errors = [math.sqrt(v * Fraction(n, df)) for v in solver**2 @ e**2]
    i, j = np.triu_indices(design.shape[1])
    m2, m3, m4 = (sum(e**power) / n for power in (2, 3, 4))
    curved = sum(residual(np.c_[design, (rational(y) - e) ** 2], e) ** 2)
    jarque_bera = n * (m3**2 / m2**3 + (m4 / m2**2 - 3) ** 2 / 4) / 6
    tests = (
        koenker(design),
        koenker(design[:, i] * design[:, j]),
        jarque_bera,
        (n * m2 / curved - 1) * (df - 1),
    )
    return X, y, [*errors, *map(float, tests)]


@pytest.mark.parametrize("case", ["epoch-seconds", "epoch-ns", "tight-fit", "mixed-scales", "near-collinear"])
@given(cuts=st.lists(st.integers(0, 60), max_size=6), by_row=st.booleans(), order=st.randoms())
def test_keeps_its_digits_through_any_tree_of_merges(case, cuts, by_row, order):
    X, y, truth = exact_figures(case)
    learn = learned_by_row if by_row else learned
    parts = [learn(robust(), X[rows], y[rows]) for rows in np.split(np.arange(60), sorted(cuts)) if len(rows)]
    while len(parts) > 1:
        order.shuffle(parts)
        parts.append(parts.pop() + parts.pop())
    assert digits(figures(parts[0]), truth) > 13


@pytest.mark.parametrize("case", ["tight-fit", "near-collinear"])
def test_keeps_its_digits_when_read_after_every_row(case):
    X, y, truth = exact_figures(case)
    model = robust()
    for row in range(len(y)):
        learned_by_row(model, X[row : row + 1], y[row : row + 1]).result()
    assert digits(figures(model), truth) > 13


@pytest.mark.parametrize("case", ["epoch-ns", "tight-fit", "near-collinear"])
def test_keeps_its_digits_with_very_unequal_weights(case):
    X, y = (part[:40] for part in hard_case(case))
    w = 2.0 ** np.random.default_rng(0).integers(-20, 20, 40)
    design = np.c_[np.ones(40), X]
    solver = exact_inverse(exact_gram(design, w)) @ rational(design).T * rational(w)
    residuals = rational(y) - rational(design) @ (solver @ rational(y))
    model = learned(robust(), X[:3], y[:3], w[:3]) + learned_by_row(robust(), X[3:], y[3:], w[3:])
    assert digits(model.result("HC0").bse.values(), list(map(math.sqrt, solver**2 @ residuals**2))) > 13


def test_aliased_columns_change_nothing():
    X, y, _ = sample()
    wide = figures(learned(robust(), X.assign(d=1.8 * X.a + 32, e=7.0), y))
    assert np.isnan(wide[4:6]).all()
    assert wide[:4] + wide[6:] == close(figures(learned(robust(), X, y)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 2])
def test_too_few_rows_give_nan(rows):
    model = learned(robust(), B_X[:rows], B_Y[:rows])
    assert np.isnan(figures(model)).all()
    assert {finding.holds for finding in model.result("HC1").assumptions().values()} == {None}
    assert "too few rows" in model.result("HC1").summary()


@pytest.mark.filterwarnings("error")
def test_an_exact_fit_has_no_residuals_to_test():
    assert np.isnan(figures(learned(robust(), B_X / 10, 0.3 + B_X / 7))[2:]).all()


def test_errors_say_what_to_do():
    plain = learned(OLS(), B_X, B_Y)
    for refused in (lambda: plain.result("HC1"), *(getattr(plain.result(), test) for test in TESTS)):
        with pytest.raises(StreamolsError, match="fourth_moments=True"):
            refused()
    with pytest.raises(StreamolsError, match="second pass"):
        robust().result("HC3")
    with pytest.raises(MergeError, match="fourth_moments"):
        plain + robust()
    model = learned(robust(), B_X, B_Y)
    for refused in (
        lambda: model.learn_many(np.eye(51), np.ones(51)),
        lambda: model.learn_one(dict.fromkeys(range(51), 1), 1),
        lambda: robust(features=range(51)),
    ):
        with pytest.raises(StreamolsError, match=r"limit of 50.*fourth_moments"):
            refused()
    assert figures(model) == figures(learned(robust(), B_X, B_Y))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exponent", [-290, -200, 200, 290])
def test_extreme_magnitudes_give_the_answer_or_an_error(exponent):
    scale = 2.0**exponent
    model = from_bytes(
        (learned(robust(), B_X[:2] * scale, B_Y[:2]) + learned(robust(), B_X[2:] * scale, B_Y[2:])).to_bytes()
    )
    assert model.weights[0] * scale == pytest.approx(0.8)
    if abs(exponent) == 200:
        assert (model.result("HC0").bse[0] * scale) ** 2 == pytest.approx(26 / 625)
    else:
        with pytest.raises(DataError if exponent < 0 else StreamolsError, match="rescale"):
            model.result("HC0")


def test_a_state_with_the_wrong_moments_is_refused():
    content = storage.decode(*storage.unpack(learned(robust(), B_X, B_Y).to_bytes()))[1]
    content["learned"]["statistics"][0]["fourth"] = np.zeros((1, 2, 3))
    with pytest.raises(StateError, match="fourth moments"):
        from_bytes(storage.encode(content))


@pytest.mark.parametrize("broken", [None, "linearity", "no collinearity", "constant variance", "normality"])
def test_the_report_finds_the_broken_assumption(broken):
    rng = np.random.default_rng(5)
    a, b = rng.uniform(1, 2, (2, 2000))
    noise = rng.uniform(-1, 1, 2000) if broken == "normality" else rng.normal(size=2000)
    y = (
        3 * a
        + (3 * a * a if broken == "linearity" else 0)
        + noise * (a**0.7 if broken == "constant variance" else 1)
    )
    columns = {"a": a, "<b>": a + b / 20 if broken == "no collinearity" else b}
    report = learned(robust(), columns, y).result().assumptions(alpha=0.01)
    assert [name for name, finding in report.items() if not finding.holds] == [broken] * bool(broken)
    assert all(bool(finding.advice) != finding.holds for finding in report.values())
    assert ("in doubt" in str(report)) == bool(broken)
    assert "<b>" not in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["linearity"]["holds"] is (broken != "linearity")


def test_the_report_without_fourth_moments_checks_what_it_can():
    report = learned(OLS(), {"x": B_X, "z": 2 * B_X}, B_Y).result().assumptions()
    assert [finding.holds for finding in report.values()] == [None, False, None, None]
    assert "fourth_moments=True" in report["normality"].evidence
