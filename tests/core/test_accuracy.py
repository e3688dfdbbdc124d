"""Digits, against rational arithmetic and NIST."""

import os
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from reference import (
    HARD_CASES,
    as_rows,
    digits,
    exact_fit,
    exact_gram,
    exact_inverse,
    fit_digits,
    hard_case,
    learned,
    learned_by_row,
    nist,
    rational,
    shared_file,
)

from streamols import OLS
from streamols.compiler import processor


def by_random_tree(model, X, y, w):
    rng = np.random.default_rng(2)
    shards = np.array_split(rng.permutation(len(y)), 13)
    parts = [learned(model.clone(), X[s], y[s], None if w is None else w[s]) for s in shards]
    while len(parts) > 1:
        parts.append(parts.pop(rng.integers(len(parts))) + parts.pop(rng.integers(len(parts))))
    return parts[0]


def by_single_merges(model, X, y, w):
    for i in range(len(y)):
        model.learn_many(X[i : i + 1], y[i : i + 1], None if w is None else w[i : i + 1])
    return model


@pytest.mark.parametrize("learn", [learned, learned_by_row, by_random_tree, by_single_merges])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases(case, weighted, learn):
    X, y = hard_case(case)
    w = np.random.default_rng(0).lognormal(size=len(y)) if weighted else None
    result, truth = learn(OLS(), X, y, w).result(), exact_fit(X, y, w)
    if case in ("Wampler1", "Wampler2"):
        assert digits(result.params.values(), truth.params) >= 14
        assert result.sigma2 >= 0
        assert abs(result.sigma2 - truth.sigma2) <= 1e-26 * y.var()
    else:
        assert fit_digits(result, truth) >= (11 if case == "Filip" else 14)


@pytest.mark.parametrize("name", ["Longley", "Wampler1", "Wampler2"])
def test_the_cases_that_need_no_file_are_nists(name):
    for ours, theirs in zip(hard_case(name), nist(name), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("learn", [learned, learned_by_row, by_random_tree])
def test_a_polynomial_of_degree_ten_like_filips(learn):
    rng = np.random.default_rng(4)
    x = rng.uniform(-8.8, -3.1, 82)
    X, y = x[:, None] ** np.arange(1, 11), 0.85 + 0.07 * np.tanh(2 * (x + 6.5)) + 0.003 * rng.normal(size=82)
    assert fit_digits(learn(OLS(), X, y, None).result(), exact_fit(X, y)) >= 11


CAPS = {"Norris": 14.1, "Pontius": 13.5, "NoInt1": 14.7, "NoInt2": 15, "Filip": 7.6, "Longley": 14.6}
CAPS |= {f"Wampler{i}": 13.2 if i == 2 else 15 for i in range(1, 6)}


@pytest.mark.parametrize("name", CAPS)
def test_nist_certified_coefficients(name):
    text = shared_file("nist", f"{name}.dat").read_text()
    certified = [float(value) for value in re.findall(r"^\s+B\d+\s+(\S+)", text, re.MULTILINE)]
    result = learned(OLS(fit_intercept="NoInt" not in name), *nist(name)).result()
    assert digits(result.params.values(), certified) >= CAPS[name] - 0.3


@pytest.mark.parametrize("case", ["epoch-seconds", "near-collinear", "Longley"])
def test_each_prediction_is_the_exact_one(case):
    X, y = (part[:60] for part in hard_case(case))
    model, ours, exact = OLS(), [], []
    for i, x in enumerate(as_rows(X)):
        if i > X.shape[1]:
            ours.append(model.predict_one(x))
            exact.append(float(exact_fit(X[:i], y[:i]).exact_params @ rational([1, *X[i]])))
        else:
            model.predict_one(x)
        model.learn_one(x, y[i])
    assert digits(ours, exact) >= 15
    assert (
        digits(
            model.predict_many(X), map(float, rational(np.c_[X[:, 0] ** 0, X]) @ exact_fit(X, y).exact_params)
        )
        >= 15
    )


@pytest.mark.slow
def test_a_million_rows_of_predict_then_learn():
    rng = np.random.default_rng(3)
    t, u = np.arange(1e6 + 999), rng.normal(size=10**6 + 999)
    X, y = np.c_[1.7e9 + t, u, u + 1e-6 * rng.normal(size=len(u))], 2 * t + u + rng.normal(size=len(u))
    model = OLS()
    for x, target in zip(as_rows(X), y.tolist(), strict=True):
        model.predict_one(x)
        model.learn_one(x, target)
    # A prediction far out along one axis shows the coefficient that predict_one uses for it.
    used = [model.predict_one({}), *(model.predict_one({j: 2.0**200}) / 2.0**200 for j in range(3))]
    truth = exact_fit(X, y)
    assert digits(used, truth.params) >= 14
    assert fit_digits(model.result(), truth) >= 14


def test_a_light_far_row_costs_no_digits():
    X, y = (part[:400].copy() for part in hard_case("epoch-seconds"))
    w = np.ones(400)
    X[[7, -1], 0], w[[7, -1]] = 0.1, 1e-30
    assert fit_digits(learned(OLS(), X, y, w).result(), exact_fit(X, y, w)) >= 14


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge(intercept):
    X, y = (part[:200] for part in hard_case("near-collinear"))
    gram = exact_gram(np.column_stack([np.ones(200)] * intercept + [X, y]))
    penalty = np.diag([Fraction(0)] * intercept + [Fraction(0.25)] * 2)
    params = exact_inverse(gram[:-1, :-1] + penalty) @ gram[:-1, -1]
    rss = gram[-1, -1] - 2 * params @ gram[:-1, -1] + params @ gram[:-1, :-1] @ params
    model = OLS(fit_intercept=intercept, l2=0.25)
    for x, target in zip(as_rows(X), y, strict=True):
        model.predict_one(x)
        model.learn_one(x, target)
    assert model.predict_one({0: 1.0, 1: 1.0}) == pytest.approx(float(params.sum()), rel=1e-15)
    assert digits(model.result().params.values(), map(float, params)) >= 15
    assert model.sigma2 == pytest.approx(float(rss / (200 - len(params))), rel=1e-15)


@pytest.mark.parametrize("width", [2, 3, 4, 7, 23, 70])
def test_threads_and_odd_widths(width):
    rng = np.random.default_rng(width)
    X = rng.normal(size=(300_007 // width, width)) + 100 * rng.integers(2, size=width)
    y = X.sum(axis=1) + rng.normal(size=len(X))
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    for layout in (X, np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2], X[::-1].copy()[::-1]):
        np.testing.assert_allclose(list(learned(OLS(), layout, y).weights.values()), expected, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/proc/cpuinfo").exists() or "avx2" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX2"
)
@pytest.mark.parametrize("level", ["x86-64-v3", "generic"])
def test_other_vector_widths(level):
    if level == processor.level:
        pytest.skip("the other tests run at this width")
    features = ",".join(f"+{feature}" for feature in processor.X86_LEVELS.get(level, ()))
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    chosen = "(hard_cases and (learned or tree)) or odd_widths or exact_one or lanes_agree"
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parents[1]), "-k", chosen]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-3000:]
