"""Learning, merging and saving the sums of fixed effects."""

import contextlib
import datetime as dt
import itertools
import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from effect_cases import assert_exact, exact_fit, model_of, panel
from inference_data import close, values
from interrupts import assert_whole_after_any_interrupt

from streamols import (
    OLS,
    DataError,
    Grouped,
    MergeError,
    StateError,
    StreamolsError,
    fit,
    from_bytes,
    threads,
)
from streamols.data import key_index
from streamols.data.keys import hashes
from streamols.effects import level_sums
from streamols.store import storage

ROWS, TERMS = panel(1500, 100), "stamp + x | unit + firm^year"
TRUTH = exact_fit(ROWS, ["stamp", "x"], ["unit", "firm^year"])
KEYS = {
    "wide integers": lambda n: (n - 50) * 2**56,
    "huge integers": lambda n: 2**63 + n,
    "floats": lambda n: n / 2,
    "text": lambda n: f"u{n}",
    "long text": lambda n: f"a name longer than any view, ü {n}",
    "dates": lambda n: dt.date(2020, 1, 1) + dt.timedelta(n),
    "times": lambda n: dt.datetime(2020, 1, 1, tzinfo=dt.UTC) + dt.timedelta(hours=n),
    "bytes": lambda n: bytes([n]),
}


def figures(model):
    result = model.result()
    return [
        *result.params.values(),
        *result.bse.values(),
        result.nobs,
        result.df_resid,
        result.rsquared_overall,
    ]


def frames_of(rows):
    yield from (polars := pl.from_pandas(rows), rows, pa.table(rows), rows.to_dict("list"))
    yield rows.astype({"unit": "category"})
    yield polars.cast({"unit": pl.Categorical}) if polars["unit"].dtype == pl.String else polars


@pytest.mark.parametrize("kind", KEYS)
def test_a_key_is_the_same_from_any_library_in_any_order(kind):
    rows = ROWS.assign(unit=[KEYS[kind](n) for n in ROWS.unit.tolist()])
    for first, second in zip(frames_of(rows[:700]), [*frames_of(rows[700:1400])][::-1], strict=True):
        model = model_of(first, TERMS)
        model.learn_many(second, second["y"])
        for row in rows[1400:].to_dict("records"):
            model.learn_one(row, row["y"])
        assert_exact(model.result(), TRUTH)
    opened = pickle.loads(pickle.dumps(model))
    assert list(opened.result().effects("unit")) == sorted(set(rows.unit))
    for result, frame in itertools.product(
        [opened, pickle.loads(pickle.dumps(model.result()))], frames_of(rows)
    ):
        assert ((rows.y - np.asarray(result.predict_many(frame))) ** 2).sum() == close(model.result().ssr)


def test_texts_that_share_a_hash_stay_apart(monkeypatch):
    def colliding(values):
        return hashes(values if type(values) is np.ndarray else values.str.head(2))

    monkeypatch.setattr(key_index, "hashes", colliding)
    monkeypatch.setattr("streamols.data.keys.hashes", colliding)
    rows = pl.from_pandas(ROWS.assign(unit="u" + ROWS.unit.astype(str))).sort("unit")
    for parts in ([rows], [rows.filter(short := pl.col("unit").str.len_bytes() == 2), rows.filter(~short)]):
        assert_exact(fit(parts, formula=f"y ~ {TERMS}").result(), TRUTH)


def test_a_number_and_its_text_are_refused_as_two_levels():
    total = model_of(ROWS, TERMS) + model_of(ROWS.astype({"unit": str}), TERMS)
    with pytest.raises(DataError, match=r"'unit': it has both (\d+) and '\1'"):
        total.result()
    mixed = ROWS.assign(unit=[n if n % 2 else f"u{n}" if n % 3 else float(n) for n in ROWS.unit])
    assert_exact(result := model_of(mixed, TERMS).result(), TRUTH)
    assert list(result.effects("unit"))[:3] == [0, 1, 3]


def test_arrays_name_their_columns_by_number():
    model = OLS(terms="Q(0) + Q(1) | Q(2) + Q(3)^Q(4)")
    model.learn_many(ROWS[["stamp", "x", "unit", "firm", "year"]].to_numpy(), ROWS.y)
    assert_exact(model.result(), TRUTH)
    assert (len(model.result().effects(2)), len(model.result().effects("3^4"))) == (100, 60)


@pytest.mark.parametrize("size", [1, 100, 1500])
@pytest.mark.parametrize(
    "library", [pl.from_pandas, lambda rows: rows, pa.table], ids=["polars", "pandas", "pyarrow"]
)
@pytest.mark.sampled(9)
def test_rows_that_lack_a_value_or_a_key_are_dropped_and_counted(library, size):
    rows = ROWS.assign(firm="f" + ROWS.firm.astype(str), unit=ROWS.unit.astype("Int64"))
    rows.loc[::7, "unit"], rows.loc[::11, "firm"], rows.loc[::13, "x"], rows.loc[::17, "y"] = (
        None,
        None,
        None,
        None,
    )
    rows.loc[5::50, ["w", "year"]] = 0, 77
    model = OLS(terms=TERMS, missing="drop")
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        if size == 1:
            model.learn_one(row := part.to_dict("records")[0], row["y"], row["w"])
        else:
            model.learn_many(library(part), part.y.to_numpy(), part.w.to_numpy())
    assert_exact(
        model.result(), exact_fit(rows.dropna().query("w > 0"), ["stamp", "x"], ["unit", "firm^year"], "w")
    )
    assert model.dropped == {name: count for name, count in rows.isna().sum().items() if count}
    assert model.n_dropped == len(rows) - len(rows.dropna())
    lacking = rows.drop(columns="y").isna().any(axis=1) | (rows.year == 77)
    assert np.array_equal(np.isnan(np.asarray(model.predict_many(library(rows)))), lacking)


def test_a_bad_row_is_named_and_changes_nothing():
    model, keyless = model_of(ROWS, TERMS), ROWS.assign(firm=ROWS.firm.where(ROWS.index != 900))
    before = model.to_bytes()
    for act, message in [
        (lambda: model.learn_many(keyless, ROWS.y), "row 900, column 'firm': the value is missing"),
        (lambda: model.predict_many(keyless), "row 900, column 'firm': the value is missing"),
        (
            lambda: model.learn_many(ROWS.assign(unit=-1), ROWS.y.where(ROWS.index != 9, np.inf)),
            "row 9, column 'y'",
        ),
        (
            lambda: model.learn_many(ROWS.drop(columns="unit"), ROWS.y),
            "'unit': it holds the keys of a fixed effect",
        ),
        (
            lambda: model.learn_one({"stamp": 1, "x": 1, "unit": 1, "firm": 1}, 1),
            "'year': the value is missing",
        ),
        (
            lambda: model.predict_one({"stamp": 1, "x": 1, "unit": 1, "firm": 1}),
            "'year': the value is missing",
        ),
        (
            lambda: model.learn_one({"stamp": 1, "x": 1, "unit": [], "firm": 1, "year": 1}, 1),
            "'unit'.*cannot be a key",
        ),
    ]:
        with pytest.raises(DataError, match=message):
            act()
    with pytest.raises(MergeError, match="terms"):
        model += OLS(terms="stamp + x | unit")
    assert model.to_bytes() == before


def test_categories_may_gain_levels_at_any_time():
    rows = ROWS.assign(g=np.sort(ROWS.unit * ROWS.year % 11)[::-1])
    rows = rows.assign(**{f"g{n}": 1.0 * (rows.g == n) for n in range(1, 11)})
    model, other = (model_of(part, "C(g) + x | unit + firm") for part in (rows[:200], rows[900:]))
    for row in rows[200:330].to_dict("records"):
        model.learn_one(row, row["y"])
    model.learn_many(rows[330:900], rows.y[330:900])
    assert_exact((other + model).result(), exact_fit(rows, [*rows.columns[-10:], "x"], ["unit", "firm"]))


def test_batches_and_shards_of_any_size_cost_only_their_own_levels(monkeypatch):
    rng, copied, room_for = np.random.default_rng(0), [], level_sums.LevelSums._room_for
    rows = panel(360_000, 150_000, 300)
    expected = figures(model_of(rows, TERMS, "w"))
    monkeypatch.setattr(
        level_sums.LevelSums, "_room_for", lambda *a: copied.append(len(made := room_for(*a))) or made
    )
    cuts = np.append(0, np.sort(rng.choice(len(rows), 400, replace=False)))
    parts = [rows[start:stop] for start, stop in itertools.pairwise([*cuts, len(rows)])]
    model = OLS(terms=TERMS)
    for part in parts:
        model.learn_many(part, part.y, part.w)
    for total in (model, sum(model_of(part, TERMS, "w") for part in parts)):
        assert figures(total) == close(expected, 1e-13)
    assert sum(copied) < 30 * len(rows)  # a copy of all the levels each time would be 200 times


def test_memory_follows_the_levels_and_their_pairs():
    def peak(batches):
        rows, model = panel(20_000, 100, 30), OLS(terms="x | unit + firm + year")
        tracemalloc.start()
        for _ in range(batches):
            model.learn_many(rows, rows.y)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(2) and peak(100) < 1.5 * peak(10)  # noqa: PT018 (the first only loads the kernels)


@pytest.mark.parametrize(
    "model", [OLS(terms=TERMS), Grouped(OLS(terms=TERMS), "firm")], ids=["alone", "grouped"]
)
def test_too_many_levels_are_refused(model, monkeypatch):
    monkeypatch.setattr(threads, "_ALWAYS_AFFORDABLE", 0)
    monkeypatch.setattr(threads, "_memory", lambda: 3e6)
    rows = panel(40_000, 20_000)
    with pytest.raises(StreamolsError, match=r"fixed effects.*past the limit of a third of the memory"):
        model.learn_many(rows, rows.y)
    assert model.is_blank


# From a generator as it closes.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("by", [None, "year"])
@pytest.mark.parametrize("action", ["row", "few", "many", "merge", "read"])
def test_an_interrupt_at_any_call_leaves_the_model_whole(action, by):
    start, new = (
        OLS(terms="x + C(firm) | unit + year"),
        ROWS.assign(unit=ROWS.unit + 50, firm=ROWS.firm + 1, year=1),
    )
    start = Grouped(start, by) if by else start
    other = start.clone()
    start.learn_many(ROWS[:700], ROWS.y[:700])
    other.learn_many(new, new.y)
    act = {
        "row": lambda model: model.learn_one({"x": 1, "firm": 99, "unit": 999, "year": 9}, 1.0),
        "few": lambda model: model.learn_many(new[:50], new.y[:50]),
        "many": lambda model: model.learn_many(new, new.y),
        "merge": lambda model: model.__iadd__(other),
        "read": lambda model: model.predict_many(new[:3]),
    }[action]

    def fresh():
        model = start.clone(include_attributes=True)
        model.learn_one({"x": 1, "firm": 1, "unit": 1, "year": 1}, 1.0)
        return model

    assert_whole_after_any_interrupt(fresh, act, 1 if action == "row" else 7)


def test_a_result_is_a_snapshot():
    model = model_of(ROWS, TERMS)
    result = model.result()
    model.learn_many(ROWS.assign(unit=ROWS.unit + 90), ROWS.x)
    assert_exact(result.refit(), TRUTH)
    assert (len(result.effects("unit")), len(model.result().effects("unit"))) == (100, 190)


def _damaged(array, rng):
    yield from (array[:-1], array[None], array[::-1], -array, array * 2, array * 0, array.astype(np.float32))
    for value in (-1, 0, 1, 2**31 - 1, *[np.nan, 0.5] * (array.dtype.kind == "f")):
        for _ in range(3):
            changed = array.copy()
            changed.flat[rng.integers(array.size)] = value
            yield changed


@pytest.mark.parametrize("weights", [None, "w"])
def test_damaged_sums_are_refused_or_harmless(weights):
    rows, rng, refused = panel(200, 70, 30), np.random.default_rng(0), 0
    data = model_of(
        rows.assign(firm=rows.firm.astype(str)), "x | unit + firm + year^firm", weights
    ).to_bytes()
    assert from_bytes(data).to_bytes() == data
    content = storage.decode(*storage.unpack(data))[1]
    saved = content["learned"]["statistics"][0]
    places = [
        (saved, "lines"),
        *((own, n) for own in (*saved["pairs"], *saved["levels"]) for n in range(len(own))),
    ]
    for holder, place in [*places, (saved, "pairs"), (saved, "levels"), (content["learned"], "statistics")]:
        sound = holder[place]
        changes = (
            _damaged(sound, rng)
            if isinstance(sound, np.ndarray)
            else [sound[1:], sound * 2, [None] * len(sound)]
        )
        for holder[place] in (*changes, None, 1, [], {}):
            try:
                model = from_bytes(storage.encode(content))
            except StateError:
                refused += 1
            else:
                assert holder is not saved["pairs"][0] or place == 2 or np.array_equal(holder[place], sound)
                with contextlib.suppress(StreamolsError):
                    assert model.result().nobs <= 200
        holder[place] = sound
    assert refused > 300


def test_files_keep_the_types_of_the_keys_that_the_model_has(tmp_path):
    rows = ROWS.astype({"unit": str})
    rows[700:].to_csv(tmp_path / "more.csv", index=False)
    model = fit(tmp_path / "more.csv", "y", model=model_of(rows[:700], TERMS))
    assert_exact(model.result(), TRUTH)
    pl.from_pandas(rows).write_parquet(tmp_path / "all.parquet", row_group_size=400)
    opened = fit(tmp_path / "all.parquet", formula=f"y ~ {TERMS}").result()
    assert values(opened.effects("unit")) == close(values(model.result().effects("unit")))
    assert isinstance(pd.Series(opened.effects("firm^year")).index, pd.MultiIndex)


def test_too_many_pairs_are_refused_as_they_are_learned(monkeypatch):
    monkeypatch.setattr("streamols.threads._memory", lambda: 1e9)
    keys = {f"k{j}": np.arange(100_000) % 1000 for j in range(32)}
    model = OLS(terms=f"1 | {' + '.join(keys)}")
    with pytest.raises(StreamolsError, match="the pairs of the levels of 32 fixed effects would take"):
        model.learn_many(keys, np.ones(100_000))
    assert model.is_blank


@pytest.mark.parametrize("limit", [1, 2])
def test_the_pairs_are_sorted_by_as_many_threads_as_are_allowed(limit, monkeypatch):
    used, tabulated = set(), level_sums._tabulated

    def noting(*arguments):
        used.add(threading.get_ident())
        return tabulated(*arguments)

    codes = dict(enumerate(np.random.default_rng(0).integers(50, size=(4, 100_000), dtype=np.int32)))
    monkeypatch.setattr(level_sums, "_tabulated", noting)
    monkeypatch.setattr(threads, "_limit", limit)
    tables = level_sums.tabulated([level_sums.PairList(codes, np.empty((100_000, 0)))], [50] * 4)
    assert [table[:2] for table in tables] == list(itertools.combinations(range(4), 2))
    assert len(used) == limit
