"""Each of these fails if the quick way is not taken."""

import numpy as np
import polars as pl
import pytest

from streamols import OLS
from streamols.data.formulas import batches
from streamols.data.formulas.design import FormulaDesign
from streamols.data.sparse import Entries


@pytest.mark.parametrize("terms", ["log(x) * C(g)", "x + I(g == 'a')", "poly(x, 2, raw=True) + C(x // 3)"])
def test_a_row_of_known_levels_skips_the_full_check(terms, monkeypatch):
    model, rows = OLS(terms=terms), [{"x": 2.0 + n % 5, "g": "abc"[n % 3]} for n in range(30)]
    for row in rows:
        model.learn_one(row, row["x"])
    monkeypatch.setattr(FormulaDesign, "row", None)
    for row in rows:
        model.learn_one(row, row["x"])
    assert model.nobs == 60


def test_a_large_batch_codes_each_level_once_and_spreads_no_dummies(monkeypatch):
    coded, factorize_column, spread = [], batches.factorize_column, Entries.spread
    monkeypatch.setattr(
        batches,
        "factorize_column",
        lambda column, name: coded.append(len(column)) or factorize_column(column, name),
    )
    widths = []
    monkeypatch.setattr(
        Entries, "spread", lambda self, out, places: widths.append(len(out)) or spread(self, out, places)
    )
    g = np.arange(300_000) % 200
    model = OLS(terms="0 + C(g)")
    model.learn_many(pl.DataFrame({"g": g}), g)
    assert list(model.weights.values()) == pytest.approx(range(200))
    assert sum(coded) == len(g)
    assert max(widths, default=0) < 20


@pytest.mark.parametrize("terms", ["x + z", "z + I(1 * flag)"])
def test_terms_that_are_columns_are_read_in_place(terms, monkeypatch):
    monkeypatch.setattr(batches.Columns, "__init__", None)
    x, z, flag = np.arange(9.0), np.arange(9) % 4, np.arange(9) % 3 == 0
    model = OLS(terms=terms)
    model.learn_many(pl.DataFrame({"x": x, "z": z, "flag": flag}), 2 * z + 3 * (x if "x" in terms else flag))
    assert sorted(model.weights.values()) == pytest.approx([2, 3])
