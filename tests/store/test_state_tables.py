"""States as the rows of a table, and rolled up to coarser keys."""

import datetime as dt
import sqlite3
import zlib
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import learned
from streams import DESIGNS, KINDS, expected_fit, inputs, model_of, stream

from streamols import OLS, DataError, Grouped, MergeError, StateError, StreamolsError

MERGEABLE = [kind for kind in KINDS if kind in ("plain", "fourth") or kind.startswith("timed")]
ROWS = stream(400).assign(hour=lambda rows: np.arange(len(rows)) * 7 % 11)


def hourly(kind="plain", design="open", **more):
    groups = Grouped(model_of(kind, design, **more), ["key", "hour"])
    X, y, w = inputs(groups, ROWS)
    return learned(groups, X.assign(hour=ROWS.hour), y, w)


def assert_fits(groups, rows, by):
    assert groups.keys() == list(rows[by].unique())
    for key, own in rows.groupby(by):
        expected = expected_fit(groups, own)
        assert list(groups[key].result().params.values()) == pytest.approx(expected.params, rel=1e-9)
        assert groups[key].n_dropped >= own[["a", "y"]].isna().any(axis=1).sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("design", DESIGNS)
def test_a_table_gives_back_groups_that_learn_on_alike(kind, design):
    groups = model_of(kind, design, keyed=True)
    groups.learn_many(*inputs(groups, ROWS[:300]))
    opened = Grouped.from_table(groups.to_table())
    for model in (groups, opened):
        model.learn_many(*inputs(groups, ROWS[300:]))
    assert opened.n_dropped == groups.n_dropped
    assert repr(opened) == repr(groups)
    pd.testing.assert_frame_equal(opened.results("pandas"), groups.results("pandas"), rtol=1e-14)


@pytest.mark.parametrize("kind", MERGEABLE)
@pytest.mark.parametrize("design", DESIGNS)
def test_a_rollup_is_the_fit_of_the_coarser_keys(kind, design):
    groups = hourly(kind, design)
    before = groups.to_bytes()
    assert_fits(groups.rollup("key"), ROWS, "key")
    assert_fits(Grouped.from_table(groups.to_table(), by="key"), ROWS, "key")
    assert groups.to_bytes() == before


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in MERGEABLE])
def test_models_that_count_rows_say_why_they_do_not_roll_up(kind):
    with pytest.raises(MergeError, match="rows"):
        hourly(kind).rollup("key")


def through_parquet(table, folder):
    table.to_parquet(folder / "states.parquet")
    return pl.read_parquet(folder / "states.parquet").filter(pl.col("hour") < 5)


def through_duckdb(table, folder):
    return duckdb.sql('select * from "table" where hour < 5').df()


def through_sqlite(table, folder):
    with sqlite3.connect(folder / "states.db") as database:
        table.to_sql("states", database, index=False)
        return pd.read_sql("select * from states where hour < 5", database)


@pytest.mark.parametrize("journey", [through_parquet, through_duckdb, through_sqlite])
def test_a_slice_from_a_database_has_the_inference_of_its_rows(journey, tmp_path):
    opened, rows = Grouped.from_table(journey(hourly().to_table("pandas"), tmp_path)), ROWS[ROWS.hour < 5]
    fresh = learned(opened.clone(), rows[["key", "hour", "a", "b"]], rows.y, rows.w)
    ours, theirs = (groups.within("cluster", cluster="hour", effects="key") for groups in (opened, fresh))
    assert ours.bse == pytest.approx(theirs.bse, rel=1e-14)
    assert opened.n_dropped == fresh.n_dropped


@pytest.mark.parametrize("library", ["polars", "pandas", "pyarrow"])
def test_each_library_holds_a_table(library):
    assert Grouped.from_table(hourly().to_table(library)).results().equals(hourly().results())


def test_tables_with_other_levels_add_up_and_take_keys_from_a_join():
    rows = ROWS.dropna().assign(
        city=lambda rows: np.where(rows.index < 200, rows.hour % 2, rows.hour % 3 + 1)
    )
    groups = Grouped(OLS(terms="a + C(city)"), "key")
    tables = [learned(groups.clone(), part, part.y).to_table() for part in (rows[-150:], rows[:-150])]
    table = pl.concat(tables).with_columns(region=pl.col("key") // 2).sample(fraction=1, shuffle=True, seed=0)
    regions, own = Grouped.from_table(table, by="region"), rows[rows.key < 2]
    assert regions.by == "region"
    assert regions[0].weights == pytest.approx(learned(groups.model.clone(), own, own.y).weights, rel=1e-14)


def test_a_table_carries_the_cost_of_subtractions():
    X = pd.DataFrame({"key": 0, "a": [1e14, 1e7, 1, 2, 4, 8]})
    groups = learned(Grouped(OLS(), "key"), X, np.arange(6.0))
    groups.unlearn_many(X[:1], [0.0])
    with pytest.raises(MergeError, match="13 digits"):
        Grouped.from_table(groups.to_table()).rollup("key").unlearn_many(X[1:2], [1.0])


def resealed(value, old, new):
    body = value[:-4].replace(old, new)
    return body + zlib.crc32(body).to_bytes(4, "little")


@pytest.mark.parametrize("kind", ["plain", "window"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda value: value[:-9] + bytes([value[-9] ^ 1]) + value[-8:], "row 2 .* altered"),
        (lambda value: value[:100], "row 2 .* altered"),
        (lambda value: None, "row 2 .* not a state"),
        (lambda value: value.hex(), "row 2 .* not a state"),
        (lambda value: OLS().to_bytes(), "row 2 .* not a state"),
        (lambda value: resealed(value, b"SOLS\2", b"SOLS\7"), "version 7.*upgrade"),
        (lambda value: resealed(value, b'"Grouped"', b'"warm_up"'), "unknown kind"),
        (lambda value: resealed(value, b'"settings"', b'"sittings"'), "malformed"),
    ],
)
def test_a_damaged_cell_is_refused(kind, damage, words):
    table = hourly(kind).to_table("pandas")
    table.loc[2, "state"] = damage(table.state[2])
    with pytest.raises(StateError, match=words):
        Grouped.from_table(table)


def test_other_mistakes_are_named():
    table = hourly().to_table()
    for mistake, error, words in [
        (
            lambda: Grouped.from_table(pl.concat([table, hourly(l2=1.0).to_table()])),
            MergeError,
            "differ in l2",
        ),
        (lambda: Grouped.from_table(table.drop("state")), DataError, "'state'"),
        (lambda: Grouped.from_table(table.drop("hour")), DataError, "'hour'"),
        (lambda: Grouped.from_table(table[:0]), StateError, "no rows"),
        (lambda: hourly().rollup("site"), StreamolsError, "'site' is not one of the key columns"),
        (lambda: Grouped(OLS(), "state").to_table(), StreamolsError, "key column 'state'"),
    ]:
        with pytest.raises(error, match=words):
            mistake()


@pytest.mark.parametrize("kind", ["plain", "timed-decay", "timed-window", "fourth"])
def test_a_stored_table_of_format_1_opens(kind):
    table = pl.read_parquet(Path(__file__).parents[1] / "states" / "tables-v1.parquet").filter(kind=kind)
    for key, model in Grouped.from_table(table, by="key").items():
        rows = pl.read_csv(Path(__file__).parents[1] / "states" / "tables-v1-rows.csv").to_pandas()
        expected = expected_fit(model, rows[rows.key == key])
        assert list(model.result().params.values()) == pytest.approx(expected.params, rel=1e-9)
    assert table.schema["day"] == pl.Date
    assert table["day"].min() == dt.date(2026, 1, 1)


def test_a_table_must_be_in_memory():
    table = Grouped(OLS(), "g").to_table()
    for given in (
        table.lazy(),
        duckdb.from_arrow(pl.DataFrame({"a": [1]}).to_arrow()),
        "states.parquet",
        [table, table],
    ):
        with pytest.raises(StreamolsError, match="one table in memory"):
            Grouped.from_table(given)


def test_a_table_too_large_for_the_memory_is_refused(monkeypatch):
    groups = Grouped(OLS(), "g")
    groups.learn_many({"g": range(1000)}, range(1000))
    monkeypatch.setattr("streamols.threads._ALWAYS_AFFORDABLE", 0)
    monkeypatch.setattr("streamols.threads._memory", lambda: 3e5)
    with pytest.raises(StreamolsError, match="a table of 1,000 states would take"):
        groups.to_table()
