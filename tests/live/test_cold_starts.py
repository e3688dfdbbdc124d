"""The first rows: `min_periods`, `prior` and a penalty that can be changed."""

import datetime as dt
from functools import partial

import numpy as np
import pytest
from reference import B_X, B_Y, learned
from sklearn.linear_model import Ridge
from streams import KINDS, by_row, inputs, model_of, stream

from streamols import OLS, DataError, DecayingOLS, Grouped, MergeError, RollingOLS, StreamolsError


@pytest.mark.parametrize("kind", [OLS, RollingOLS, DecayingOLS])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_cold_model_predicts_the_mean(kind, intercept, keyed):
    single = kind(*[10**12] * (kind is not OLS), fit_intercept=intercept, min_periods=4)
    model, predictions = Grouped(single, "g") if keyed else single, []
    X = {"g": [0] * 5, "x": B_X} if keyed else {"x": B_X}
    path = model.clone().learn_path(X, B_Y, bse=True)
    for row, y in enumerate(B_Y):
        x = {name: column[row] for name, column in X.items()}
        predictions.append(model.predict_one(x))
        assert model.predict_many({name: [value] for name, value in x.items()})[0] == pytest.approx(
            predictions[-1]
        )
        model.learn_one(x, y)
        own = model[0] if keyed else model
        figures = [
            own.intercept,
            own.weights["x"],
            own.sigma2,
            *own.result().params.values(),
            *path.params[row],
            *path.bse[row],
        ]
        assert np.isnan(figures).tolist() == [row < 3] * len(figures)
    later = [1, 2, 2, 5.5 if intercept else 44 / 7]
    np.testing.assert_allclose(
        [predictions, path.prediction], [[0, *later], [np.nan if keyed else 0, *later]]
    )


def test_the_prior_is_a_ridge_on_the_difference():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9, 2)), rng.normal(size=9)
    model = learned(OLS(l2=3.0, prior={0: 1.5}), X, y)
    ridge = Ridge(alpha=3.0).fit(X, y - 1.5 * X[:, 0])
    assert [model.intercept, *model.weights.values()] == pytest.approx(
        [ridge.intercept_, *np.add(ridge.coef_, [1.5, 0])]
    )


@pytest.mark.parametrize("kind", [OLS, RollingOLS, DecayingOLS])
@pytest.mark.parametrize("settings", [{}, {"features": ["x", "z"]}, {"terms": "x + z"}], ids=str)
def test_the_prior_predicts_before_any_row(kind, settings):
    model = kind(l2=1.0, prior={"x": 2.0}, **settings)
    for fit in (model, Grouped(model, "g")):
        assert fit.predict_one({"g": 1, "x": 3, "z": 1}) == 6
        assert fit.predict_many({"g": [1], "x": [3], "z": [1]}) == [6]
    assert model.learn_path({"x": [3], "z": [1]}, [0]).prediction == [6]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keyed", [False, True])
def test_mutate_keeps_the_rows(kind, keyed):
    rows = stream(gaps=0)
    changed, made = (
        by_row(model_of(kind, keyed=keyed), rows[:99]),
        by_row(model_of(kind, keyed=keyed, l2=5.0), rows),
    )
    x = inputs(made, rows)[0].iloc[0].to_dict()
    changed.predict_one(x)
    changed.mutate({"model": {"l2": 5.0}} if keyed else {"l2": 5.0})
    assert by_row(changed, rows[99:]).predict_one(x) == pytest.approx(made.predict_one(x), 1e-12)
    assert not list(changed.differences(made))


@pytest.mark.parametrize(
    ("act", "error", "cause"),
    [
        (lambda: OLS(prior={"x": 1}), StreamolsError, "needs l2"),
        (lambda: OLS(["x"], l2=1, prior={"X": 1}), StreamolsError, "prior names 'X'"),
        (lambda: OLS(l2=1, prior={"Intercept": 1}), StreamolsError, "never penalised"),
        (lambda: OLS(l2=1, prior={"z": 1}).learn_many({"x": [1]}, [1]), DataError, "prior names it"),
        (lambda: OLS(l2=1, prior={"x": 1}) + OLS(l2=1), MergeError, "prior"),
        (lambda: RollingOLS(5, min_periods=6), StreamolsError, "never has"),
        (lambda: RollingOLS(5, half_life="1h"), StreamolsError, "both be in rows"),
        (lambda: OLS().mutate({"features": ["x"]}), StreamolsError, "not a mutable"),
        (lambda: OLS().mutate({"l2": -1}), StreamolsError, "0 or more"),
    ],
)
def test_refusals(act, error, cause):
    with pytest.raises(error, match=cause):
        act()


def test_sigma2_is_unbiased_with_a_half_life_inside_a_window():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 200_000))
    path = RollingOLS(12, half_life=3).learn_path({"x": x}, x + 2 * noise)
    assert path.sigma2[12:].mean() == pytest.approx(4, rel=0.015)


def test_min_periods_leaves_no_bias_in_any_units():
    """A fixed penalty would: once x has held still for many half-lives, the ridge is all that is left."""
    for unit in (1e-3, 1.0, 1e3):
        x = unit * np.append(np.arange(100.0) % 40, np.full(2000, 20.0))
        model = learned(DecayingOLS(100, min_periods=10), {"x": x}, 2 * x)
        assert model.predict_one({"x": 40 * unit}) == pytest.approx(80 * unit)


FADED_CLOCKS = {
    "a late row": lambda t: np.where(np.arange(len(t)) == 2, t - 1e5, t),
    "a gap": lambda t: np.where(np.arange(len(t)) < 3, t, t + 1e5),
}


@pytest.mark.parametrize("clock", FADED_CLOCKS)
@pytest.mark.parametrize("keys", [0, 1, 40])
@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("rows", [7, 8, 1200])
def test_a_row_whose_weight_has_faded_to_nothing_counts_by_every_route(clock, keys, window, rows):
    """The rows at fault are 10,000 half-lives old, so their decay is exactly 0."""
    rng, copies = np.random.default_rng(0), max(keys, 1)
    half_life, times = dt.timedelta(seconds=10), FADED_CLOCKS[clock](1.7e9 + np.arange(rows) / 100)
    X = {"x": rng.normal(size=rows * copies), "t": times.repeat(copies)}
    X |= {"g": np.tile(np.arange(keys), rows)} if keys else {}
    y = X["x"] + rng.normal(size=rows * copies)

    def blank(least):
        kind = partial(RollingOLS, dt.timedelta(days=9)) if window else DecayingOLS
        model = kind(half_life=half_life, time="t", min_periods=least)
        return Grouped(model, "g") if keys else model

    def in_batches(model, *cuts):
        for part in np.split(np.arange(len(y)), np.array(cuts, int) * copies):
            model.learn_many({name: column[part] for name, column in X.items()}, y[part])
        return model

    for least in (rows, rows + 1):
        by_one = blank(least)
        for row, target in enumerate(y[::copies]):
            by_one.learn_one({name: column[row * copies].item() for name, column in X.items()}, target)
            by_one.predict_one({name: column[0].item() for name, column in X.items()})
        cuts = [(), (2,), (2, 3), (3,), range(1, 7)]
        models = [by_one, *(in_batches(blank(least), *each) for each in cuts)]
        slopes = [(model[0] if keys else model).weights["x"] for model in models]
        slopes.append(blank(least).learn_path(X, y).params[-1, -1])
        assert np.isfinite(slopes).tolist() == [least == rows] * len(slopes)
