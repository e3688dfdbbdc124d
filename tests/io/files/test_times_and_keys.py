"""A time, a key and the order of inputs mean the same in every source."""

import datetime as dt
import zipfile

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

from streamols import OLS, DataError, Grouped, RollingOLS, StreamolsError, fit, regress
from streamols.data.times import one_time, read_times

RNG = np.random.default_rng(3)
SERIES = pd.DataFrame({"x": RNG.normal(size=60).cumsum(), "y": RNG.normal(size=60).cumsum()})
NEWEY_WEST = smf.ols("y ~ x", SERIES).fit(cov_type="HAC", cov_kwds={"maxlags": 4}).bse["x"]
DAYS = pd.date_range("2024-01-20", periods=60)
FIVE = "x,y\n0,1\n1,3\n2,2\n3,5\n4,4\n"


@pytest.mark.parametrize("display", ["ty", "tq", "tm"])
def test_a_stata_period_is_its_number(tmp_path, display):
    years = pd.DataFrame(
        {"t": pd.to_datetime([f"{year}-01-01" for year in range(2015, 2025)]), "y": range(10)}
    )
    years.to_stata(path := tmp_path / "a.dta", convert_dates={"t": display}, write_index=False)
    per_year, of_2020 = {"ty": (1, 2020), "tq": (4, 240), "tm": (12, 720)}[display]
    assert fit(path, "y").weights == {"t": pytest.approx(1 / per_year)}
    assert fit(path, "y", where=f"t >= {of_2020}").nobs == 5


def test_a_stata_label_names_its_category(tmp_path):
    rows = pd.DataFrame({"race": [1, 1, 2, 2, 3, 3], "y": [1.0, 1, 4, 4, 9, 9]})
    rows.to_stata(
        path := tmp_path / "a.dta", value_labels={"race": {1: "white", 2: "black"}}, write_index=False
    )
    assert regress(path, "y ~ C(race)").params == pytest.approx(
        {"Intercept": 1, "C(race)[T.black]": 3, "C(race)[T.3]": 8}
    )
    assert regress(path, "y ~ race").params["race"] == pytest.approx(4)
    for where in "race = 2", "race = 'black'":
        assert fit(path, formula="y ~ 1", where=where).intercept == 4
    rows.to_csv(tmp_path / "b.csv")  # which has only the numbers
    assert sorted(fit(tmp_path, formula="y ~ 1", model=Grouped(OLS(), "race"))) == [1, 2, 3]


def test_a_stata_file_may_have_no_rows(tmp_path):
    SERIES[:0].to_stata(tmp_path / "a.dta", write_index=False)
    assert fit(tmp_path / "a.dta", formula="y ~ x").nobs == 0
    SERIES.to_stata(tmp_path / "b.dta", write_index=False)
    assert fit(tmp_path, "y").nobs == 60


@pytest.mark.parametrize("name", ["month={}/a.csv", "day{}.csv", "dose=0.{:02}5/a.csv"])
def test_numbers_in_names_sort_by_value(tmp_path, name):
    with zipfile.ZipFile(archive := tmp_path / "all.zip", "w") as zipped:
        for month in range(1, 13):
            (path := tmp_path / "year" / name.format(month)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"x,y\n0,0\n1,{month}\n")
            zipped.write(path, name.format(month))
    paths = sorted(map(str, (tmp_path / "year").rglob("*.csv")))  # as a shell gives them
    for source in tmp_path / "year", tmp_path / "year/**/*.csv", archive, paths, tmp_path.rglob("*.csv"):
        assert fit(source, formula="y ~ x", model=RollingOLS(2)).weights == {"x": 12}
    assert fit(
        [tmp_path / "year" / name.format(n) for n in (3, 12, 5)], formula="y ~ x", model=RollingOLS(2)
    ).weights == {"x": 5}


def test_members_of_an_archive_can_be_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        for name, text in {
            "README": "Two tables.\n",
            "day.csv": FIVE,
            "/more/day.csv": FIVE + "5,6\n",
        }.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    for member, count in {"day.csv": 5, "*.csv": 5, "more": 6, "more/day.csv": 6, "**/d*.csv": 11}.items():
        assert fit(path / member, "y").nobs == count
    assert fit(tmp_path / "*.zip/day.csv", "y").nobs == 5
    assert (fit(path / "day.csv", "y") + fit(path / "more", "y")).nobs == 11
    with pytest.raises(StreamolsError, match=r"README has no .*data\.zip/\*\.csv"):
        fit(path, "y")
    with pytest.raises(StreamolsError, match="no file matches"):
        fit(path / "hour.csv", "y")


@pytest.mark.parametrize(
    ("times", "time_format"),
    [
        (pd.date_range("2024-10-27", periods=60, freq="5min", tz="Europe/Berlin").astype(str), None),
        (DAYS.strftime("%d/%m/%Y"), "%d/%m/%Y"),
        (DAYS.strftime("%d%m%Y"), "%d%m%Y"),
        ([f"{quarter / 4:.2f}" for quarter in range(60)], None),
        (pd.period_range("2001Q1", periods=60, freq="Q").astype(str), None),
    ],
)
def test_lags_go_by_the_value_of_a_time(tmp_path, times, time_format):
    rows = SERIES.assign(t=times).sample(frac=1, random_state=0)
    rows.to_csv(tmp_path / "a.csv")
    rows.to_parquet(tmp_path / "a.parquet")
    for source in rows, tmp_path / "a.csv", tmp_path / "a.parquet":
        result = regress(source, "y ~ x", lags=4, time="t", time_format=time_format)
        assert result.bse["x"] == pytest.approx(NEWEY_WEST)


@pytest.mark.parametrize(
    ("times", "time_format"),
    [
        (DAYS.strftime("%d/%m/%Y"), "%d/%m/%Y"),
        (DAYS.strftime("%Y%m%d").astype(int), "%Y%m%d"),
        (DAYS.as_unit("ms").astype(int), "ms"),
        (np.arange(45311, 45371), "days"),
    ],
)
def test_the_time_format_holds_for_windows_and_conditions(tmp_path, times, time_format):
    (rows := SERIES.assign(t=times)).to_csv(tmp_path / "a.csv")
    rows.to_parquet(tmp_path / "a.parquet")
    expected = np.polyfit(SERIES.x[11:41], SERIES.y[11:41], 1)[0]
    for source in rows, pl.from_pandas(rows).lazy(), tmp_path / "a.csv", tmp_path / "a.parquet":
        model = RollingOLS("30d", features=["x"])
        fit(source, "y", model=model, time="t", time_format=time_format, where="t < '2024-03-01'")
        assert (model.nobs, model.weights["x"]) == (30, pytest.approx(expected))


@pytest.mark.parametrize(
    "clock", ["", " 09:30", "T09:30:15", " 09:30:15.25", "T09:30:15.000001Z", " 09:30+0530", "T09:30:15-03"]
)
def test_a_model_reads_the_text_of_a_time_as_a_file_does(clock):
    text = f"2024-02-29{clock}"
    assert one_time(read_times(pl.Series([text]))[0]) == one_time(text)


@pytest.mark.parametrize(
    "text", ["2024-W09-4", "2024-02-29x09:30", "2024-02-29T24:00", "2023-02-29", "2024-02-29T09:30+25:00"]
)
def test_a_model_refuses_the_text_that_a_file_refuses(text):
    assert read_times(pl.Series([text]))[0] is None
    with pytest.raises(DataError, match="not an ISO 8601 time"):
        one_time(text)


def test_small_numbers_are_times_only_with_their_unit():
    rows = SERIES.assign(t=19000 + np.arange(60) * 43_200)
    with pytest.raises(StreamolsError, match="19000 is no likely time"):
        fit(rows, "y", model=RollingOLS("10d"), time="t")
    assert fit(rows, "y", model=RollingOLS("10d"), time="t", time_format="s").nobs == 20


def test_a_key_is_one_however_a_time_is_spelt(tmp_path):
    rows = SERIES.assign(k=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(60) % 5 * 12, "h"))
    rows[:15].to_csv(tmp_path / "1.csv")
    pl.from_pandas(rows[15:30]).write_csv(tmp_path / "2.csv")
    rows[30:45].to_excel(tmp_path / "3.xlsx")
    rows[45:].to_parquet(tmp_path / "4.parquet")
    groups = fit(tmp_path, "y", model=Grouped(OLS(["x"]), "k"))
    assert {key: groups[key].nobs for key in groups} == dict.fromkeys(rows.k[:5].dt.to_pydatetime(), 12)


@pytest.mark.parametrize("names", ["12", "21"])
def test_whole_numbers_are_one_key_among_many(tmp_path, names):
    (tmp_path / names[0]).write_text("k,y\nother,0\n" + "".join(f"{k},1\n" for k in range(3000)))
    (tmp_path / names[1]).write_text("k,y\n" + "".join(f"{k}.0,1\n" for k in range(3000)))
    assert len(fit(tmp_path, formula="y ~ 1", model=Grouped(OLS(), "k"))) == 3001


def test_a_32_bit_key_does_not_pass_for_another(tmp_path):
    rows = pl.DataFrame({"k": pl.Series([0.1, 0.2, 0.3, 0.4] * 2, dtype=pl.Float32), "y": range(8)})
    rows.write_csv(tmp_path / "a"), rows.write_parquet(tmp_path / "b")
    with pytest.raises(StreamolsError, match="32-bit"):
        regress(tmp_path, "y ~ C(k)")
    assert len(regress(tmp_path, "y ~ C(k)", text=["k"]).params) == 4


def test_stored_text_is_no_default_feature(tmp_path):
    SERIES.assign(zip="01234").to_parquet(tmp_path / "a")
    assert fit(tmp_path / "a", "y").features == ["x"]


def test_a_model_with_text_for_dates_reads_a_file_as_text(tmp_path):
    (rows := SERIES.assign(day=DAYS[np.arange(60) % 3].astype(str))).to_csv(tmp_path / "a.csv")
    for blank in OLS(terms="x + C(day)"), OLS(terms="x | day"), Grouped(OLS(["x"]), "day"):
        model = fit(tmp_path / "a.csv", model=fit(rows, "y", model=blank.clone()))
        expected = fit([rows, rows], "y", model=blank.clone())
        assert model.predict_many(rows).tolist() == pytest.approx(expected.predict_many(rows).tolist())


def test_keys_may_be_in_a_pandas_index():
    rows = SERIES.assign(firm=np.arange(60) % 6, year=np.arange(60) // 6)
    plain, indexed = (
        regress(source, "y ~ x | firm + year", cluster="firm", where="year > 1")
        for source in (rows, rows.set_index(["firm", "year"]))
    )
    assert (indexed.nobs, indexed.bse) == (48, plain.bse)


def test_a_duckdb_relation_is_read_twice():
    relation = duckdb.from_df(SERIES.assign(day=[dt.date(2024, 1, 1) + dt.timedelta(n) for n in range(60)]))
    assert regress(relation, "y ~ x", lags=4, time="day").bse["x"] == pytest.approx(NEWEY_WEST)


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_a_pandas_categorical_keeps_its_order_in_a_file(tmp_path, save, is_ordered):
    rows = SERIES.assign(
        arm=pd.Categorical(["new", "old", "mid"] * 20, ["old", "new", "unused", "mid"], is_ordered)
    )
    save(rows, path := tmp_path / "a")
    assert list(regress(path, "y ~ arm").params) == ["Intercept", "arm[T.new]", "arm[T.mid]"]
    assert fit(path, formula="y ~ arm").to_bytes().count(b"unused") == is_ordered
    total = fit(path, formula="y ~ arm") + fit(rows, formula="y ~ arm")
    assert total.weights == pytest.approx(fit(rows, formula="y ~ arm").weights)
    assert fit(path, formula="y ~ 1", where="arm > 'new'").nobs == 20


def save_arrow_stream(rows, path):
    table = pa.Table.from_pandas(rows)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


@pytest.mark.parametrize("levels", [["old", "new", "mid"], [1, 2, 3]])
@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather, save_arrow_stream])
def test_a_pandas_categorical_may_have_missing_values(tmp_path, save, levels):
    rows = SERIES.assign(arm=pd.Categorical(levels * 19 + [None] * 3, levels, ordered=True))
    save(rows, path := tmp_path / "a")
    found = regress(path, "y ~ x + C(arm)", missing="drop")
    expected = regress(rows.dropna(), "y ~ x + C(arm)")
    assert found.nobs == 57
    assert found.params == pytest.approx(expected.params)


def test_a_float_is_one_key_with_or_without_an_exponent(tmp_path):
    rows = SERIES.assign(k=[1e-7, 1e-5, 1.5e-4, 1e-2, 1e22] * 12)
    (
        rows.to_csv(tmp_path / "1"),
        pl.from_pandas(rows).write_csv(tmp_path / "2"),
        rows.to_parquet(tmp_path / "3"),
    )
    for source in tmp_path, tmp_path / "2":
        assert sorted(fit(source, "y", model=Grouped(OLS(["x"]), "k"))) == rows.k[:5].tolist()


@pytest.mark.parametrize(
    "blank", [Grouped(OLS(["x"]), "k"), OLS(terms="x | k"), OLS(terms="x + C(k)")], ids=repr
)
def test_a_32_bit_key_does_not_pass_for_another_in_a_later_call(tmp_path, blank):
    rows = pl.from_pandas(SERIES).with_columns(k=pl.Series([0.5, 0.1, 0.2] * 20, dtype=pl.Float32))
    rows.write_csv(tmp_path / "a"), rows.write_parquet(tmp_path / "b")
    for names in "ab", "ba":
        first, second = (fit(tmp_path / name, "y", model=blank.clone()) for name in names)
        for join in first.__add__, lambda _: fit(tmp_path / names[1], model=first):  # noqa: B023
            with pytest.raises(DataError, match="32-bit"):
                join(second).predict_many(rows)


def test_a_files_digits_and_a_frames_text_are_not_added_as_two_keys(tmp_path):
    (rows := SERIES.assign(k=list("12345") * 12)).to_csv(tmp_path / "a")
    numbers, texts = (fit(source, "y", model=Grouped(OLS(["x"]), "k")) for source in (tmp_path / "a", rows))
    with pytest.raises(DataError, match="it has both 1 and '1'"):
        numbers += texts
    assert len(numbers) == 5


@pytest.mark.parametrize("time_format", ["%Y%m%d", "%d%m%Y"])
def test_a_time_format_of_digits_reaches_features_and_keys(tmp_path, time_format):
    dated = SERIES.assign(t=DAYS)
    rows = dated.assign(t=DAYS.strftime(time_format).astype(int))
    rows.to_csv(tmp_path / "a"), rows.to_parquet(tmp_path / "b")
    rows.assign(t=DAYS.strftime(time_format)).to_csv(tmp_path / "c")
    for source in rows, *tmp_path.iterdir():
        for formula in "y ~ t + x", "y ~ I(t >= '2024-02-01')":
            expected = fit(dated, formula=formula).weights
            assert fit(source, formula=formula, time_format=time_format).weights == pytest.approx(expected)
        assert "t" not in fit(source, "y", time_format=time_format).features


def test_a_year_stays_a_number():
    rows = SERIES.assign(year=1960 + np.arange(60))
    assert fit(rows, formula="y ~ year", time_format="%Y").weights == fit(rows, formula="y ~ year").weights


def test_plain_dates_are_keys(tmp_path):
    SERIES.assign(day=DAYS).to_csv(tmp_path / "a.csv")
    assert list(fit(tmp_path / "a.csv", "y", model=Grouped(OLS(["x"]), "day"))) == list(DAYS.date)


def test_a_pandas_frame_makes_no_series_of_plain_numbers(monkeypatch):
    asked, column = [], pd.DataFrame.__getitem__
    monkeypatch.setattr(
        pd.DataFrame, "__getitem__", lambda rows, name: asked.append(name) or column(rows, name)
    )
    fit(SERIES, formula="y ~ x + I(x**2)")
    assert not asked


def test_numbers_stay_numbers_though_a_later_batch_could_be_dates():
    batches = [SERIES[:30].assign(n=np.arange(30) * 10**6), SERIES[30:].assign(n=20240101 + np.arange(30))]
    assert (
        fit(batches, formula="y ~ n", time_format="%Y%m%d").weights == fit(batches, formula="y ~ n").weights
    )


@pytest.mark.parametrize("time_format", ["%d/%m/%Y", "%Y/%m/%d", "%d %b %Y %H:%M", "%d%m%Y"])
def test_a_year_of_two_digits_is_not_in_the_first_century(tmp_path, time_format):
    short = time_format.replace("%Y", "%y")
    rows = SERIES.assign(t=[*DAYS[:-1].strftime(time_format), DAYS[-1].strftime(short)])
    rows.to_csv(tmp_path / "a"), rows.to_parquet(tmp_path / "b")
    rows.to_json(tmp_path / "c", orient="records", lines=True)
    refusal = f"'{DAYS[-1]:{short}}' is not a time in the format"
    for source in rows, *tmp_path.iterdir():
        uses = [{"where": "t >= '2024-02-01'"}, {"lags": 4, "time": "t"}]
        for options in uses + [{"formula": "y ~ t"}] * (time_format != "%d%m%Y"):  # digits may be numbers
            with pytest.raises(StreamolsError, match=refusal):
                regress(source, **{"formula": "y ~ x", "time_format": time_format} | options)
    dated = SERIES.assign(t=DAYS)
    with pytest.raises(StreamolsError, match="is no time there"):
        fit(dated, "y", where=f"t < '{DAYS[9]:{short}}'", time_format=time_format)
    assert fit(dated, "y", where=f"t < '{DAYS[9]:{short}}'", time_format=short).nobs == 9


@pytest.mark.parametrize("texts", [0, 20, 50])
def test_a_workbooks_dates_need_not_be_in_the_time_format(tmp_path, texts):
    dated = SERIES.assign(t=DAYS, k=DAYS[np.arange(60) % 7])
    cells = {name: [*dated[name][:texts].dt.strftime("%d/%m/%Y"), *dated[name][texts:]] for name in "tk"}
    dated.assign(**cells).to_excel(path := tmp_path / "a.xlsx", index=False)
    for options in {"cluster": "k"}, {"lags": 4, "time": "t"}, {"where": "t >= '2024-02-01'"}:
        found = regress(path, "y ~ t + x", time_format="%d/%m/%Y", **options)
        assert found.bse == pytest.approx(regress(dated, "y ~ t + x", **options).bse)


def test_iso_text_does_not_stand_in_for_a_format_that_looks_like_it():
    assert read_times(pl.Series(["2024-13-01", "2024-01-13"]), "%Y-%d-%m").dt.day().to_list() == [13, None]
