"""Formulas in windows, under decay and by group."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from streamols import OLS, DecayingOLS, Grouped, RollingOLS, from_bytes

TERMS = "np.log(x) + C(g) + z:C(g)"


@pytest.fixture
def data():
    random, n = np.random.default_rng(2), 120
    levels = np.concatenate([random.choice(list("abc"), 60), random.choice(list("bcd"), 60)])
    frame = pd.DataFrame({"x": random.uniform(1, 2, n), "z": random.normal(size=n), "g": levels})
    return frame.assign(y=frame.x + (frame.g == "c") + random.normal(size=n))


def taught(model, data, way):
    if way == "rows":
        for row in data.to_dict("records"):
            model.predict_one(row)
            model.learn_one(row, row["y"])
    else:
        for part in (data[:50], data[50:]):
            getattr(model, way)(part, part.y)
    return from_bytes(model.to_bytes())


@pytest.mark.parametrize("way", ["rows", "learn_many", "learn_path"])
def test_a_baseline_that_leaves_the_window_is_replaced(data, way):
    model, expected = (
        taught(RollingOLS(50, terms=TERMS), data, way),
        smf.ols(f"y ~ {TERMS}", data[-50:]).fit(),
    )
    assert list(model.result().params) == list(expected.params.index)
    assert model.result().params == pytest.approx(expected.params.to_dict())
    assert model.predict_one(data.iloc[-1].to_dict()) == pytest.approx(expected.fittedvalues.iloc[-1])
    assert math.isnan(model.predict_one({"x": 1, "z": 1, "g": "a"}))
    assert math.isnan(model.predict_many({"x": [1], "z": [1], "g": ["a"]})[0])


@pytest.mark.parametrize("way", ["rows", "learn_many", "learn_path"])
def test_decay_weights_the_dummies(data, way):
    expected = smf.wls(f"y ~ {TERMS}", data, weights=0.5 ** (np.arange(120)[::-1] / 30)).fit()
    assert taught(DecayingOLS(30, terms=TERMS), data, way).result().params == pytest.approx(
        expected.params.to_dict()
    )


@pytest.mark.parametrize("way", ["rows", "learn_many"])
def test_each_group_has_its_own_levels(data, way):
    data["half"] = np.arange(120) // 60
    groups = taught(Grouped(OLS(terms=TERMS), by="half"), data, way)
    for key, part in data.groupby("half"):
        expected = smf.ols(f"y ~ {TERMS}", part).fit()
        assert groups[key].result().params == pytest.approx(expected.params.to_dict())
        np.testing.assert_allclose(groups.predict_many(part), expected.fittedvalues)
    pooled = smf.ols(f"y ~ {TERMS}", data).fit()
    assert groups.pooled().params == pytest.approx(pooled.params.to_dict())
    lacking = {"half": 1, "x": 1, "z": 1, "g": "a"}
    assert math.isnan(groups.predict_one(lacking))
    assert math.isnan(groups.predict_many(pd.DataFrame([lacking]))[0])
