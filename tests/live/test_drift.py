"""The alarm after wild values, and on data with no noise."""

import numpy as np
import pytest

from streamols import OLS, DecayingOLS, ResidualDrift, RollingOLS

T, U = np.arange(3000.0), np.random.default_rng(0).normal(size=(3000, 4))
EXACT = {
    "whole numbers": (T % 7, 2 * (T % 7)),
    "a trend": (T / 10, 0.3 + 0.7 * (T / 10)),
    "mixed scales": (U, U @ [0.1, -3, 4e3, 5] + 0.1),
    "cancelling": (T / 7 + 1e3, (T / 7 + 1e3) * 0.3 - 300),
    "heavy tails": (np.exp(3 * U[:, 0]), 0.3 * np.exp(3 * U[:, 0])),
}


def alarms(residuals):
    detector, rows = ResidualDrift(), []
    for row, residual in enumerate(residuals.tolist()):
        detector.update(residual)
        rows += [row] * detector.drift_detected
    return rows


@pytest.mark.parametrize("wild", [0, 1, 3, slice(500)], ids=str)
@pytest.mark.parametrize("size", [30, 1e4, 1e60])
def test_a_wild_start_does_not_hide_a_later_shift(wild, size):
    residuals = np.random.default_rng(1).normal(size=4100)
    residuals[wild] = size * np.resize([1, -1], 4100)[wild]
    residuals[4000:] += 10
    rows = np.array(alarms(residuals))
    assert rows[rows >= 4000][0] <= 4002
    assert (rows < 4000).sum() <= 3


@pytest.mark.parametrize("model", [OLS(), RollingOLS(50), DecayingOLS(30)], ids=lambda m: type(m).__name__)
@pytest.mark.parametrize("case", EXACT)
def test_rounding_is_no_alarm_but_a_break_is(case, model):
    X, y = EXACT[case]
    assert alarms(model.clone().learn_path(X, y, residuals=True).residuals) == []
    broken = model.clone().learn_path(X, y + 0.01 * (T >= 2000), residuals=True)
    assert 2000 <= alarms(broken.residuals)[0] <= 2003


def test_rounding_is_no_alarm_row_by_row():
    model, residuals = OLS(), []
    for x, y in zip(*(part[:300] for part in EXACT["a trend"]), strict=True):
        residuals.append(model.recursive_residual({"x": x}, y))
        model.learn_one({"x": x}, y)
    assert set(residuals[2:]) == {0}


def test_a_few_zeros_at_the_start_are_no_alarm():
    assert alarms(np.r_[0, 0, 0, np.random.default_rng(2).normal(size=200)]) == []
