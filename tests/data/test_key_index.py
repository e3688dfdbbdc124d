"""The key index, against a dict that numbers the same keys."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamols import OLS, Grouped
from streamols.data.key_index import KeyIndex, Levels
from streamols.data.keys import KeyColumn, key_sets

KINDS = {"integers": int, "text": "k{}".format, "dates": lambda n: dt.date.fromordinal(730_000 + int(n))}
LIBRARIES = [list, pl.Series, pa.array, lambda values: pd.Series(values, dtype=object)]


@pytest.mark.parametrize("names", [("a",), ("a", "b")])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_levels_are_numbered_as_they_first_appear(kind, names):
    rng, levels, expected = np.random.default_rng(0), Levels(names), {}
    for batch in range(16):
        values = {name: [kind(n) for n in rng.integers(0, 3 + batch, 30)] for name in names}
        if batch % 3 == 2:
            values[names[-1]][4] = None
        columns = {name: KeyColumn.of(LIBRARIES[batch % 4](keys), name) for name, keys in values.items()}
        rows, before = list(zip(*values.values(), strict=True)), levels.copy()
        assert levels.find(columns).tolist() == (found := [expected.get(row, -1) for row in rows])
        codes = [-1 if None in row else expected.setdefault(row, len(expected)) for row in rows]
        assert levels.add(columns).tolist() == codes
        assert before.find(columns).tolist() == found
        levels = pickle.loads(pickle.dumps(levels)) if batch == 8 else levels
    assert levels.keys() == [key if len(names) > 1 else key[0] for key in expected]
    assert levels.order().tolist() == [expected[key] for key in sorted(expected)]


@pytest.mark.parametrize(
    "column",
    [np.arange(100) % 7, pl.Series([5, None, 6, 5]), pl.Series(["a", "b", None, "a"])],
    ids=["ints", "gaps", "text"],
)
def test_integers_and_text_never_become_python_objects(column, monkeypatch):
    monkeypatch.setattr(KeyIndex, "keys", None)
    levels, keys = Levels(("k",)), {"k": KeyColumn.of(column, "k")}
    assert levels.add(keys).tolist() == levels.add(keys).tolist() == levels.find(keys).tolist()


def test_keys_are_removed_and_put_back():
    index = KeyIndex(["a", "b", "c"])
    index.assign([1], [None])
    assert (index.find(["b", "c", None]).tolist(), index.n_removed) == ([-1, 2, -1], 1)
    assert b"\x01b" not in pickle.dumps(index)
    assert index.take(index.live()).keys() == ["a", "c"]
    assert index.add(["b", "a"]).tolist() == [3, 0]
    index.truncate(3)
    index.assign([1], ["b"])
    assert (index.codes, index.n_removed) == ({"a": 0, "b": 1, "c": 2}, 0)


def test_names_of_key_columns():
    assert key_sets("a + b^c") == key_sets(["a", "b ^ c", "a"]) == [("a",), ("b", "c")]


def test_keys_may_be_in_a_pandas_index():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"firm": list("abcd") * 6, "year": np.repeat(range(6), 4), "x": rng.normal(size=24)})
    y, indexed = rng.normal(size=24), rows.set_index(["firm", "year"])
    for make in lambda: OLS(terms="x + C(year) | firm"), lambda: Grouped(OLS(features=["x"]), by="firm"):
        ours, expected = make(), make()
        ours.learn_many(indexed, y)
        expected.learn_many(rows, y)
        assert ours.predict_many(indexed).tolist() == expected.predict_many(rows).tolist()
    plain = OLS()
    plain.learn_many(indexed, y)
    assert list(plain.weights) == ["x"]
