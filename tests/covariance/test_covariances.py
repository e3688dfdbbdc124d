"""Clusters in several ways, and other models and tests under decay."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pandas as pd
import pytest
from inference_data import close, sample, values
from reference import exact_gram, exact_inverse, learned, rational

from streamols import OLS, DecayingOLS, Grouped, StreamolsError

i = np.arange(60)
GRID = pd.DataFrame({"firm": i % 5, "year": i // 5 % 4, "shift": i % 3, "a": i * 7 % 11, "b": i * i % 13})
Y = i * 5 % 17 + i * i * 3 % 7


def groups(data=GRID):
    return learned(Grouped(OLS(["a", "b"]), ["firm", "year", "shift"]), data, Y)


# From R's fixest 0.14.2: feols(y ~ a + b | effect, cluster = ways).
@pytest.mark.parametrize(
    ("ways", "effect", "errors"),
    [
        (["firm", "year"], None, [2.4549366513120, 0.2933343040829, 0.1449729480627]),
        (["firm", "year"], "firm", [0.2680275950802, 0.1269402344858]),
        (["firm", "year", "shift"], None, [2.7991036426813, 0.2577178422630, 0.3149665678469]),
        (["firm", "year", "shift"], "firm", [0.2353299982493, 0.2579935810863]),
    ],
)
def test_negative_variances_are_repaired_as_in_fixest(ways, effect, errors):
    result = groups().within("cluster", ways, effect) if effect else groups().pooled("cluster", ways)
    assert values(result.bse) == close(errors, 1e-11)
    assert "negative eigenvalues" in result.summary()
    assert math.isnan(result.fvalue)
    assert "negative eigenvalues" not in groups().pooled("cluster", ways[0]).summary()


@pytest.mark.parametrize(("shift", "scale"), [(1.7e9, 1.0), (0.0, 2.0**-60), (1.7e15, 2.0**40)])
def test_the_repair_keeps_its_digits(shift, scale):
    data = GRID.assign(a=GRID.a + shift, b=GRID.b * scale)
    design = np.c_[np.ones(60), data[["a", "b"]]]
    solver = exact_inverse(exact_gram(design)) @ rational(design).T
    influence, covariance = solver * (Y - rational(design) @ (solver @ Y.astype(object))), 0
    for sign, codes in ((1, data.firm), (1, data.year), (-1, data.firm * 4 + data.year)):
        totals = influence @ pd.get_dummies(codes, dtype=int).to_numpy(object)
        covariance += sign * totals @ totals.T * 4 * 59 / (3 * 57)  # the fewest clusters are the 4 years
    with localcontext(prec=300):
        matrix = np.vectorize(lambda v: Decimal(v.numerator) / v.denominator)(covariance)
        sign = matrix
        for _ in range(500):  # Newton's iteration for the matrix sign
            adjugate = np.array([np.cross(sign[(r + 1) % 3], sign[(r + 2) % 3]) for r in range(3)])
            sign = (sign + adjugate / (adjugate[0] @ sign[0])) / 2
        expected = [float((v / 2).sqrt()) for v in (matrix + sign @ matrix).diagonal()]
    assert values(groups(data).pooled("cluster", ["firm", "year"]).bse) == close(expected, 1e-11)


def test_a_covariance_says_what_it_needs():
    with pytest.raises(StreamolsError, match="cov_type='cluster' needs clusters: learn with Grouped"):
        OLS().result("cluster")
    with pytest.raises(StreamolsError, match="cov_type must be"):
        OLS().result("decay")
    clustered = groups().pooled("cluster")
    assert clustered.refit(cov_type="nonrobust").bse == groups().pooled().bse
    assert clustered.refit(cov_type="nonrobust").refit(cov_type="cluster").bse == clustered.bse
    assert "under 30" not in clustered.summary()


def test_refits_and_tests_under_decay():
    X, y, w = sample()
    result = learned(DecayingOLS(25), X, y, w).result()
    for refit, features, target in (
        (result.refit(["c", "a"]), ["c", "a"], y),
        (result.refit(["y", "c"], target="b"), ["y", "c"], X.b),
    ):
        expected = learned(DecayingOLS(25, features), X.assign(y=y), target, w).result()
        assert (refit.cov_type, refit.df_inference) == ("decay", close(expected.df_inference))
        assert values(refit.pvalues) == close(values(expected.pvalues))
    assert list(result.compare_f_test(result.refit(["a"]))) == close(result.f_test("b = c = 0"))
    other = learned(DecayingOLS(25), *sample(seed=1)).result()
    gap = values(result.params) - values(other.params)
    covariance = sum(pd.DataFrame(fit.cov_params()).to_numpy() for fit in (result, other))
    assert result.chow_test(other).fvalue == close(gap @ np.linalg.solve(covariance, gap) / 4)
    with pytest.raises(StreamolsError, match="not valid under decay"):
        result.anova()


def test_two_stages_under_decay():
    X, y, w = sample()
    X["a"] += X.c
    ours, decay = (
        learned(DecayingOLS(25), X, y, w).result().two_stage("a", "c"),
        0.5 ** (np.arange(80)[::-1] / 25),
    )
    exog, instruments = (np.c_[np.ones(80), X[[*names]]] for names in ("ab", "cb"))
    weighted = instruments.T * w * decay
    solver = np.linalg.solve(weighted @ exog, weighted)
    assert values(ours.params) == close(solver @ y)
    assert values(ours.bse) == close(np.sqrt(ours.sigma2 * (solver**2 / w).sum(axis=1)))
    assert ours.ssr == close((w * decay * (y - exog @ solver @ y) ** 2).sum())
    first = learned(DecayingOLS(25, ["b", "c"]), X, X.a, w).result()
    assert list(ours.first_stage_f["a"]) == close(first.f_test("c"))
