"""Each quick way through the table is taken where it should be."""

import tracemalloc

import numpy as np
import pytest

from streamols import OLS, DecayingOLS, Grouped, RollingOLS, from_bytes
from streamols.live import windows
from streamols.models import store
from streamols.store import arrays, buffers, schema, spec, storage


def fail(*_):
    pytest.fail("the slow way was taken")


@pytest.mark.parametrize(
    ("way", "rows", "features", "keys"),
    [("group_states", 5000, 2, 10), ("fold_cells", 20_000, 20, 3), ("add_to_each", 100, 2, 100)],
    ids=["scatter", "dealing", "tick"],
)
def test_groups_are_summed_with_no_sort(way, rows, features, keys, monkeypatch):
    calls, real = [], getattr(arrays, way)
    monkeypatch.setattr(arrays, way, lambda *given: calls.append(way) or real(*given))
    monkeypatch.setattr(arrays, "sum_by_code", fail)
    X, groups = np.random.default_rng(0).normal(size=(features, rows)), Grouped(OLS(), "key")
    groups.learn_many({"key": np.arange(rows) % keys, **dict(enumerate(X))}, X[0])
    assert (calls, groups.nobs) == ([way], rows)


def test_a_long_path_of_a_window_goes_through_the_lanes(monkeypatch):
    monkeypatch.setattr(windows.window_kernels, "follow_windows", fail)
    x = np.arange(1000.0) % 7
    assert RollingOLS(20).learn_path({"x": x}, 2 * x).params[-1] == pytest.approx([0, 2])


def test_a_long_path_of_a_window_needs_little_memory_beside_its_output(monkeypatch):
    monkeypatch.setattr("streamols.threads._limit", 2)  # each thread has a part and a work area
    x, noise = np.random.default_rng(0).normal(size=(2, 500_000))
    y, model, whole = x + noise, RollingOLS(252), RollingOLS(252, missing="drop")  # the last is not in parts
    for each in (model, whole):
        each.learn_many(x[-100:], -y[-100:])
    expected = whole.learn_path(x, y)
    tracemalloc.start()
    path = model.learn_path(x, y)
    output, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * output
    for name in ("params", "sigma2", "prediction"):
        np.testing.assert_allclose(getattr(path, name), getattr(expected, name), 1e-14)
    assert model.weights == pytest.approx(whole.weights, rel=1e-14)
    before, x[[300_000, 400_000]] = model.to_bytes(), np.nan
    with pytest.raises(ValueError, match=r"row 300,?000"):
        model.learn_path(x, y)
    assert model.to_bytes() == before


def test_single_rows_wait_in_the_buffer_without_the_store(monkeypatch):
    model = OLS()
    model.learn_one({"x": 0.0}, 1.0)
    monkeypatch.setattr(store.Store, "learn_one", fail)
    for x in range(1, 100):
        model.learn_one({"x": float(x)}, 1.0 + 2 * x)
    assert (model.nobs, model.weights) == (100, {"x": 2.0})


def test_a_new_level_does_not_drain_the_buffer(monkeypatch):
    model = OLS(terms="C(g)")
    with monkeypatch.context() as patch:
        patch.setattr(buffers, "with_rows", fail)
        for row in range(40):
            model.learn_one({"g": row // 4}, float(row // 4))
    assert model.predict_one({"g": 7}) == pytest.approx(7)


def test_plain_shards_are_added_with_no_copy(monkeypatch):
    (shard := OLS()).learn_many({"x": [0, 1, 2]}, [1, 3, 2])
    total = shard.clone() + shard
    monkeypatch.delattr(type(total._store), "merge")
    total += shard
    assert (total.nobs, shard.nobs, total.weights) == (6, 3, {"x": 0.5})


def test_a_new_key_under_decay_is_predicted_by_the_kernel_from_the_latest_rows(monkeypatch):
    fleet = Grouped(DecayingOLS(1e15), "g")
    monkeypatch.delattr(type(fleet._store), "solution")
    for y, mean in [(1.0, 1.0), (3.0, 2.0), (8.0, 4.0)]:
        fleet.learn_one({"g": y, "x": 1.0}, y)
        assert fleet.predict_one({"g": 0, "x": 1.0}) == pytest.approx(mean)


@pytest.mark.parametrize("kind", [OLS, DecayingOLS, RollingOLS])
def test_a_second_small_fit_reuses_the_settings_and_the_layout(kind, monkeypatch):
    kind(l2=0.5).learn_many({"x": [0, 1, 2]}, [1, 3, 2])
    monkeypatch.setattr(spec.Spec, "__post_init__", fail)
    monkeypatch.setattr(schema.Schema, "of_names", fail)
    (model := kind(l2=0.5)).learn_many({"x": [0, 1]}, [1, 3])
    assert model.weights["x"] == pytest.approx(1.0, rel=1e-2)


def test_shards_of_one_job_are_opened_with_no_manifest_read_twice(monkeypatch):
    for shard, y in zip(shards := [OLS(), OLS()], [[1, 3, 2], [0, 2, 4]], strict=True):
        shard.learn_many({"x": [0, 1, 2]}, y)
    from_bytes(shards[0].to_bytes())
    monkeypatch.setattr(storage, "decode", fail)
    assert from_bytes(shards[1].to_bytes()).weights == {"x": 2.0}
