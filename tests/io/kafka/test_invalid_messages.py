import numpy as np
import pytest
from engine_cases import require_engine

from streamols import OLS, DecayingOLS, KafkaTopic, fit

require_engine("confluent_kafka")

from mock_kafka import MockCluster  # noqa: E402


@pytest.mark.parametrize("invalid", ["raise", "drop"])
@pytest.mark.parametrize("model", [OLS(), DecayingOLS(1e15)], ids=str)
def test_a_fill_value_costs_one_message(model, invalid):
    rows = [{"a": a, "b": b, "y": a - b} for a, b in np.random.default_rng(0).normal(size=(30, 2)).tolist()]
    with MockCluster() as kafka:
        kafka.send([*rows[:20], {"a": 3.4e38, "b": 3.4e38, "y": 1.0}, *rows[20:]], partition=1)
        topic = KafkaTopic("readings", kafka.settings)
        model = fit(topic, "y", model=model.clone({"invalid": invalid}))
    assert (model.weights, model.nobs) == (pytest.approx({"a": 1, "b": -1}), pytest.approx(30))
    assert (topic.malformed(model), model.n_dropped) == ((1, 0) if invalid == "raise" else (0, 1))
