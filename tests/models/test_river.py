"""The models as river's tools see them."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from reference import B_X, B_Y, exact_fit, fit_digits, learned, learned_by_row
from river import checks, compose, datasets, ensemble, evaluate, linear_model, metrics, preprocessing

from streamols import OLS, DecayingOLS, Grouped, RollingOLS

MODELS = [OLS(), OLS(l2=0.5, fit_intercept=False), RollingOLS(), RollingOLS(5), DecayingOLS(), DecayingOLS(3)]


SETTINGS = [{}, {"weighting": "frequency"}, {"missing": "drop", "min_periods": 5}, {"l2": 2.0}]
NAMING = [{"features": ["gallup"]}, {"terms": "log(gallup) + ipsos"}, {"l2": 1.0, "prior": {"gallup": 0.5}}]
KINDS = [*MODELS, OLS(fourth_moments=True), OLS(lags=2), RollingOLS(9, half_life=3)]


@pytest.mark.parametrize("settings", SETTINGS + NAMING, ids=str)
@pytest.mark.parametrize("model", KINDS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.sampled(8)
def test_rivers_checks(model, settings, keyed):
    if getattr(model, "lags", 0) and "weighting" in settings:
        settings = {}
    # The checks leave keys out of rows, and columns out of tables. A table must have those that a model names.
    names_columns = keyed or settings in NAMING
    model = model.clone(settings | {"missing": "drop"} if names_columns else settings)
    model = Grouped(model, "ordinal_date") if keyed else model
    assert bool(model._unit_test_skips()) == keyed
    for check in checks.yield_checks(model):
        if not (names_columns and check.__name__ == "check_learn_many_matches_learn_one"):
            check(model.clone())


def test_grouped_passes_with_its_own_test_settings():
    for settings in Grouped._unit_test_params():
        checks.check_estimator(Grouped(**settings))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_memory_does_not_grow_with_rows(model):
    model, sizes = model.clone(), []
    for _ in range(6):
        learned_by_row(model, np.tile(B_X, 1000), np.tile(B_Y, 1000))
        sizes.append(model._raw_memory_usage)
    assert max(sizes) < 100_000


def test_progressive_validation_ends_at_the_batch_fit():
    model = OLS()
    error = evaluate.progressive_val_score(datasets.TrumpApproval(), model, metrics.MAE())
    rows, y = zip(*datasets.TrumpApproval(), strict=True)
    assert fit_digits(model.result(), exact_fit(pd.DataFrame(rows)[list(model.weights)], y)) >= 14
    scaled_sgd = preprocessing.StandardScaler() | linear_model.LinearRegression()
    assert (
        error.get()
        < evaluate.progressive_val_score(datasets.TrumpApproval(), scaled_sgd, metrics.MAE()).get()
    )


def test_pipelines():
    frame = pd.DataFrame({"x": B_X, "noise": B_Y})
    by_batch, by_row = compose.Select("x") | OLS(), compose.Select("x") | OLS()
    by_batch.learn_many(frame, pd.Series(B_Y))
    for x, y in zip(frame.to_dict("records"), B_Y, strict=True):
        by_row.learn_one(x, y, w=2.0)
    assert by_batch.predict_many(frame.assign(x=5)).tolist() == [5.4] * 5
    assert (by_row.predict_one({"x": 5}), by_row[-1].sigma2) == (5.4, 2.4)
    assert "0.80000" in by_row.debug_one({"x": 5})


def test_ensembles():
    for model in (
        ensemble.BaggingRegressor(OLS(), n_models=3, seed=1),
        ensemble.EWARegressor([OLS(), OLS(l2=1)]),
    ):
        for x in range(50):
            model.learn_one({"x": x}, 1 + 2 * x)
        assert model.predict_one({"x": 10}) == pytest.approx(21, rel=0.01)


class Tagged(OLS):
    def __init__(self, tag=""):
        super().__init__()
        self.tag = tag


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: m.clone(include_attributes=True),
    ],
)
def test_copies_are_independent(duplicate):
    model = learned_by_row(Tagged("kept"), B_X[:2], B_Y[:2])
    twin = learned(duplicate(model), B_X[2:], B_Y[2:])
    assert (type(twin), twin.tag, twin.sigma2, model.result().nobs) == (Tagged, "kept", 1.2, 2)
    assert model.clone().result().nobs == 0


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_a_subclass_s_private_attributes(duplicate):
    model = Tagged()
    model._history = [1.5]
    assert duplicate(model)._history == [1.5]
