"""Decay: the formulas, their statistics, and what happens when rows fade away."""

import datetime as dt
import math

import numpy as np
import pytest
from reference import B_X, B_Y, as_rows, digits, exact_gram, exact_inverse, hard_case, learned, learned_by_row

from streamols import DataError, DecayingOLS, MergeError

SECOND = dt.timedelta(seconds=1)


def exact_decayed_fit(X, y, w, decay):
    """Coefficients, standard errors and sigma2. Decays that are powers of 2 keep w·d exact."""
    Z = np.column_stack([np.ones(len(y)), X, y])
    gram, squared = exact_gram(Z, w * decay), exact_gram(Z, w * decay**2)[:-1, :-1]
    inverse = exact_inverse(gram[:-1, :-1])
    params = inverse @ gram[:-1, -1]
    sigma2 = (gram[-1, -1] - params @ gram[:-1, -1]) / (
        exact_gram(Z[:, :1], decay)[0, 0] - np.trace(inverse @ squared)
    )
    return [
        *map(float, params),
        *(math.sqrt(sigma2 * v) for v in np.diag(inverse @ squared @ inverse)),
        float(sigma2),
    ]


def figures(model):
    result = model.result()
    return [*result.params.values(), *result.bse.values(), result.sigma2]


@pytest.mark.parametrize("case", ["epoch-seconds", "tight-fit", "near-collinear", "mixed-scales"])
def test_decay_in_time_by_batch_row_path_and_merge(case):
    X, y = hard_case(case)
    rng = np.random.default_rng(0)
    t, w = 60 * (np.arange(3000) // 200 - rng.integers(3, size=3000)), rng.lognormal(size=3000)
    truth, empty = exact_decayed_fit(X, y, w, 2.0 ** ((t - t.max()) // 60)), DecayingOLS(60 * SECOND)
    by_row, by_path = empty.clone(), empty.clone()
    path = by_path.learn_path(X, y, w, t, bse=True)
    for i, x in enumerate(as_rows(X)):
        assert by_row.predict_one(x) == pytest.approx(path.prediction[i], rel=1e-13, abs=1e-13)
        by_row.learn_one(x, y[i], w[i], t=t[i])
    shards = [learned(empty.clone(), X[s], y[s], w[s], t=t[s]) for s in np.array_split(np.arange(3000), 5)]
    for model in (learned(empty.clone(), X, y, w, t=t), by_row, by_path, sum(shards), sum(shards[::-1])):
        assert digits(figures(model), truth) >= 14
    assert digits([*path.params[-1], *path.bse[-1], path.sigma2[-1]], truth) >= 14


@pytest.mark.parametrize(("half_life", "length"), [(3, 700), (77.7, 2000), (1e5, 200_000)])
def test_decay_in_rows(half_life, length):
    rng = np.random.default_rng(1)
    X = np.c_[1.7e9 + np.arange(length), rng.normal(size=length)]
    y, w = np.arange(length) + X[:, 1] + rng.normal(size=length), np.ones(length)
    truth = exact_decayed_fit(X, y, w, 0.5 ** (np.arange(length)[::-1] / half_life))
    # Rows that are skipped do not age the others.
    X, y, w = np.insert(X, -9, 0.0, axis=0), np.insert(y, -9, np.nan), np.insert(w, -9, 1.0)
    X, y, w = np.insert(X, -4, 0.0, axis=0), np.insert(y, -4, 5.0), np.insert(w, -4, 0.0)
    for learn in (learned, learned_by_row):
        assert digits(figures(learn(DecayingOLS(half_life, missing="drop"), X, y, w)), truth) >= 14
    path = DecayingOLS(half_life, missing="drop").learn_path(X, y, w, bse=True)
    assert digits([*path.params[-1], *path.bse[-1], path.sigma2[-1]], truth) >= 14


@pytest.mark.parametrize(("half_life", "most"), [(3, 0.98), (30, 0.96)])
def test_sigma2_is_unbiased_and_intervals_cover(half_life, most):
    """With hardly more effective rows than coefficients, the intervals err on the wide side."""
    rng, trials, model = np.random.default_rng(2), 4000, DecayingOLS(half_life)
    variances, covered, predicted = [], [], []
    for _ in range(trials):
        X = rng.normal(size=(8 * half_life + 1, 2))
        y = 1 + X @ [2, -1] + rng.normal(0, 1.5, len(X))
        model.learn_many(X[1:], y[1:])
        result, new = model.result(), model.predict_dist_one(as_rows(X[:1])[0])
        low, high = result.conf_int(0.05)[0]
        variances.append(result.sigma2)
        covered.append(low < 2 < high)
        predicted.append(0.025 < new.cdf(y[0]) < 0.975)
    assert np.mean(variances) == pytest.approx(2.25, abs=3 * np.std(variances) / trials**0.5)
    assert 0.94 < np.mean(covered) < most
    assert 0.94 < np.mean(predicted) < most


@pytest.mark.parametrize("idle", [0.0, 0.1, 1.7e9])
def test_a_long_idle_feature_is_right_or_aliased_and_recovers(idle):
    moves = np.r_[0, 1, 2, np.zeros(8000), 0, 1, 2]
    x, y, half_life = idle + moves, 3 + 2 * ((idle + moves) - idle), math.log(0.5) / math.log(0.9)
    model, slopes = DecayingOLS(half_life), []
    for value, target in zip(x, y, strict=True):
        model.learn_one({0: value}, target)
        slopes.append(model.predict_one({0: idle + 1}) - model.predict_one({0: idle}))
        if len(slopes) % 37 == 0:
            slopes.append(model.weights[0])
    path = DecayingOLS(half_life).learn_path(x, y)
    for values in (np.array(slopes), np.nan_to_num(path.params[:, 1])):
        assert ((values == 0) | (abs(values - 2) < 1e-9)).all()
        assert (values[100], values[7000], values[-1]) == pytest.approx((2, 0, 2), abs=1e-13)
    assert model.intercept == pytest.approx(3 - 2 * idle, rel=1e-14)


@pytest.mark.parametrize("gap", [10, 40, 60, 70, 80, 90, 100, 110, 300, 450, 2000, 10**9])
def test_after_a_long_gap_each_fit_is_right_or_aliased(gap):
    rng = np.random.default_rng(3)
    X, y, t = rng.normal(size=(16, 3)), rng.normal(size=16), np.repeat([0, gap], 8)
    path, model = (
        DecayingOLS(SECOND).learn_path(X, y, t=t),
        learned(DecayingOLS(SECOND), X[:8], y[:8], t=t[:8]),
    )
    for i in range(8, 16):
        model.learn_one(as_rows(X)[i], y[i], t=gap)
        for params in (np.array(list(model.result().params.values())), path.params[i]):
            kept, decay = ~np.isnan(params), 2.0 ** -np.minimum(gap - t[: i + 1], 1000)
            gram = exact_gram(np.c_[np.ones(16), X, y][: i + 1, [*kept, True]], decay)
            assert digits(params[kept], map(float, exact_inverse(gram[:-1, :-1]) @ gram[:-1, -1])) >= 9
        if not math.isnan(model.sigma2):
            expected = exact_decayed_fit(X[: i + 1, kept[1:]], y[: i + 1], 1.0, decay)[-1]
            assert model.sigma2 == pytest.approx(expected, rel=1e-9)
    assert not model.result().aliased
    assert model.sigma2 > 0


def test_ridge_under_decay_keeps_its_penalty():
    rng = np.random.default_rng(4)
    X, y, model = rng.normal(size=(60, 2)), rng.normal(size=60), DecayingOLS(5, l2=2.0, fit_intercept=False)
    for x, target in zip(as_rows(X), y, strict=True):
        model.predict_one(x)
        model.learn_one(x, target)
    weighted = X.T * 0.5 ** (np.arange(60)[::-1] / 5)
    assert model.predict_one({0: 1, 1: 1}) == pytest.approx(
        np.linalg.solve(weighted @ X + 2 * np.eye(2), weighted @ y).sum()
    )


def test_values_too_small_for_decay_are_refused():
    with pytest.raises(DataError, match=r"column 0.*rescale"):
        learned(DecayingOLS(5), B_X * 1e-80, B_Y).result()


def test_merges_without_meaning_are_refused():
    with pytest.raises(MergeError, match="half_life"):
        DecayingOLS(SECOND) + DecayingOLS(2 * SECOND)
    naive, aware = (
        learned(DecayingOLS(SECOND), B_X, B_Y, t=dt.datetime(2024, 1, 1, tzinfo=z)) for z in (None, dt.UTC)
    )
    with pytest.raises(DataError, match="time zone"):
        naive + aware
