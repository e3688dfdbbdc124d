"""A column needs only its declaration, and what each key holds beside its sums survives every format."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from reference import learned
from saved_cases import CASES, SINCE_FORMAT_3
from streams import KINDS, inputs, model_of, stream

from streamols import OLS, DataError, DecayingOLS, Grouped, RollingOLS, from_bytes, load
from streamols.store import storage
from streamols.store import table as tables
from streamols.store.table import Column, Snapshot

STATES = Path(__file__).parents[1] / "states"


@pytest.mark.parametrize("kind", ["plain", "fourth", "timed-window", "timed-decay"])
def test_a_declared_column_is_resized_copied_merged_saved_and_rolled_back(kind, monkeypatch):
    monkeypatch.setitem(tables.DECLARED, "alarms", alarms := Column("alarms"))

    def counts(groups):
        table = groups._store.compact()
        return {key: count for key, count in zip(groups, table[alarms].tolist(), strict=False) if count}

    fleet, rows = model_of(kind, keyed=True), stream(300, keys=30)
    learned(fleet, *inputs(fleet, rows[rows.key < 3]))
    fleet._store.table[alarms][fleet._store.table.keys.find([1, 2])] = 10, 20
    learned(fleet, *inputs(fleet, rows[rows.key >= 3]))
    with pytest.raises(KeyboardInterrupt), Snapshot(fleet._store.table) as table:  # noqa: PT012
        codes = table.enter([1, 99])
        table[alarms][codes] += 1
        raise KeyboardInterrupt
    fleet.pop(0)
    for twin in (fleet, from_bytes(fleet.to_bytes()), Grouped.from_table(fleet.to_table())):
        assert counts(twin) == {1: 10, 2: 20}
    assert counts(fleet + fleet) == {1: 20, 2: 40}
    assert counts(Grouped.from_table(fleet.to_table().with_columns(key=0))) == {0: 30}


@pytest.mark.parametrize(
    ("name", "version"),
    [
        (name, version)
        for first, cases in {2: CASES, 3: SINCE_FORMAT_3}.items()
        for name in cases
        for version in range(first, storage.VERSION + 1)
    ],
)
def test_each_format_opens_with_all_that_its_keys_hold(name, version):
    begin, go_on = (CASES | SINCE_FORMAT_3)[name]
    expected = go_on(begin())
    assert go_on(load(STATES / f"v{version}" / f"{name}.ols")) == pytest.approx(expected, 1e-12, nan_ok=True)


@pytest.mark.parametrize("name", ["unlearned", "dropped-window"])
@pytest.mark.parametrize("version", [1, 2])
def test_so_does_each_format_of_a_table(name, version):
    (begin, go_on), table = CASES[name], pl.read_parquet(STATES / f"tables-v{version}-corrected.parquet")
    assert go_on(Grouped.from_table(table.filter(case=name))) == pytest.approx(go_on(begin()), rel=1e-12)


def test_a_table_of_states_keeps_labels_that_are_not_yet_due():
    begin, go_on = CASES["delayed-fleet"]
    assert go_on(Grouped.from_table(begin().to_table())) == pytest.approx(go_on(begin()), rel=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_fails_late_leaves_no_trace(kind):
    fleet, rows = model_of(kind, keyed=True, time="ts"), stream(200, keys=9, jitter=9)
    before = learned(fleet, *inputs(fleet, rows[rows.key < 4][:40])).to_bytes()
    with pytest.raises(DataError, match="in order"):
        fleet.learn_path(*inputs(fleet, rows[100:]), delay="1s")
    assert fleet.to_bytes() == before


@pytest.mark.parametrize(
    "model", [RollingOLS(50), DecayingOLS(1e15), RollingOLS(50, half_life=1e15)], ids=str
)
def test_a_key_with_no_rows_is_predicted_from_the_others(model):
    x, fleet = np.arange(12.0), Grouped(model.clone({"missing": "drop"}), "g")
    path = fleet.learn_path({"g": [1, 2] * 6, "x": x}, 1000 + 2 * x)
    assert np.isnan(path.prediction).tolist() == [True] * 2 + [False] * 10
    fleet.learn_one({"g": 3, "x": None}, 0.0)
    for key in (3, 4):
        assert fleet.predict_one({"g": key, "x": 5.0}) == pytest.approx(1010)
        assert fleet.predict_dist_one({"g": key, "x": 5.0}).mu == pytest.approx(1010)
    assert list(fleet.predict_many({"g": [1, 3, 4], "x": [5.0] * 3})) == pytest.approx([1010] * 3)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("how", ["unlearn", "minus", "window"])
def test_a_level_or_key_that_has_gone_leaves_no_name(how, keyed):
    level = pl.Series(["secret", "b", "c", "b", "c", "b"], dtype=pl.Enum(["c", "secret", "b"]))
    rows = pl.DataFrame({"g": level, "x": [0.5, 1, 2, 4, 8, 9], "y": range(6), "key": "public"})
    rows = rows.with_columns(key=pl.Series(["secret"] + ["public"] * 5)) if how != "window" else rows
    model = RollingOLS(5, terms="x + C(g)") if how == "window" else OLS(terms="x + C(g)")
    model = Grouped(model, "key") if keyed else model
    part = learned(model.clone(), rows[:1], rows["y"][:1])
    assert b"secret" in part.to_bytes()
    model.learn_path(rows, rows["y"], delay=None if how == "window" else 2)
    if how == "unlearn":
        model.unlearn_many(rows[:1], rows["y"][:1])
    assert b"secret" not in (model - part if how == "minus" else model).to_bytes()


def test_a_sparse_feature_that_has_gone_leaves_no_name():
    model = learned(OLS(), {"x": [0, 1, 2]}, [1, 3, 2])
    model.learn_many(row := {"x": [1], "secret": [1]}, [5])
    model.unlearn_many(row, [5])
    assert b"secret" not in model.to_bytes()
