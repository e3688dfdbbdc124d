"""Each format that is read gives the fit of its rows, and each that is not is named."""

import datetime as dt
import gzip
import io
import pickle
import sqlite3
import sys
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

from streamols import OLS, DecayingOLS, Grouped, StreamolsError, fit
from streamols.io.files import formats

DATA = pd.DataFrame(
    {
        "city": ["Oslo", "Lima", "Oslo", "Lima", "Oslo", "Lima", "Oslo"],
        "x": [0.1, 1 / 3, 2, np.nan, 4, 5e-7, 6],
        "n": [3, 1, 4, 1, 5, 9, 2],
        "y": [1.5, 3, 2, 5, 4, 9, 7],
    }
)
FORMULA = "y ~ x + n + C(city)"


def assert_fits(source, data=DATA, formula=FORMULA, **options):
    result, expected = (
        fit(source, formula=formula, missing="drop", **options).result(),
        smf.ols(formula, data).fit(),
    )
    assert result.params == pytest.approx(expected.params.to_dict(), rel=1e-10)
    assert (result.nobs, result.n_dropped) == (expected.nobs, len(data) - expected.nobs)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def as_bytes(save, **options):
    save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


SAVED = {
    "workbook": lambda: as_bytes(DATA.to_excel, index=False, engine="openpyxl"),
    "workbook with a margin": lambda: as_bytes(DATA.to_excel, startrow=3, startcol=2, engine="openpyxl"),
    "Stata 114": lambda: as_bytes(DATA.to_stata, version=114),
    "Stata 118": lambda: as_bytes(DATA.to_stata, version=118),
    "Feather": lambda: as_bytes(DATA.to_feather),
    "Arrow stream": lambda: as_bytes(pl.from_pandas(DATA).write_ipc_stream),
    "Parquet": lambda: as_bytes(DATA.to_parquet),
    "aligned": lambda: (
        DATA.to_string(index=False, float_format=repr)
        .replace("np.float64", "")
        .translate({40: "", 41: ""})
        .encode()
    ),
    "ragged spaces": lambda: (
        DATA.to_csv(index=False, na_rep="NA")
        .replace(",", " \t ")
        .replace("\t ", " ", 3)
        .replace("\t", " ")
        .replace("\n", " \n  ")
        .encode()
    ),
}


@pytest.mark.parametrize("wrapping", ["none", "gzip", "zip"])
@pytest.mark.parametrize("form", SAVED)
def test_a_format_is_known_by_its_content(tmp_path, monkeypatch, form, wrapping):
    monkeypatch.setattr(formats, "_STATA_ROWS", 3)
    path, content = tmp_path / "data [1]", SAVED[form]()
    path.write_bytes(gzip.compress(content) if wrapping == "gzip" else content)
    assert_fits(zipped(path, {"inner": content}) if wrapping == "zip" else path)
    assert_fits(path, DATA[DATA.n > 1], where="n > 1")


@pytest.mark.parametrize("form", ["workbook", "Stata 114", "Stata 118", "Feather", "Arrow stream"])
def test_a_file_cut_short_is_named(tmp_path, form):
    content = SAVED[form]()
    (tmp_path / "data").write_bytes(content[: len(content) * 4 // 5])
    with pytest.raises(StreamolsError, match=r"data is (damaged|not a readable)"):
        fit(tmp_path / "data", "y", missing="drop")


def test_an_archive_is_read_as_a_folder(tmp_path, caplog):
    members = {
        "d/a.csv": DATA[:3].to_csv(),
        "d/b.parquet": as_bytes(DATA[3:].to_parquet),
        "__MACOSX/._a": "?",
    }
    assert_fits(zipped(tmp_path / "a.zip", members))
    assert not caplog.text
    with pytest.raises(StreamolsError, match=r"a\.zip/d/c\.csv, row 2, column 'y'"):
        assert_fits(zipped(tmp_path / "a.zip", members | {"d/c.csv": "city,x,n,y\nOslo,1,1,oops"}))


def test_the_sheets_of_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Empty"
    sales = book.create_sheet("Sales")
    rows = [[dt.datetime(2025, 1, 1 + x, 12 * (x % 2)), "007", x, y] for x, y in enumerate([1, 3, 2, 5, 4])]
    for row in [["Sales of y"], [], ["day", "k", "x", "y"], *rows, ["Total", None, 10, 15]]:
        sales.append(row)
    book.create_sheet("Read me").append(["Sales of y, by day"])
    book.save(path := tmp_path / "a.xlsx")
    assert fit(path, "y", model=Grouped(OLS(), by="k"))["007"].weights == {"x": 0.8}
    ages = np.array([(rows[-1][0] - row[0]) / dt.timedelta(days=1) for row in rows])
    slope = np.polyfit(range(5), [row[3] for row in rows], 1, w=0.5 ** (ages / 2))[0]
    decaying = fit(path, "y", features=["x"], time="day", model=DecayingOLS(dt.timedelta(days=1)))
    assert decaying.weights == {"x": pytest.approx(slope)}
    book.create_sheet("Notes").append(["x", "y"])
    sales["D5"] = "three"
    book.save(path)
    for sheet, message in [
        (None, "sheets 'Sales', 'Notes'; name one, as in `sheet='Sales'`"),
        ("Sails", "sheets 'Empty', 'Sales', 'Read me', 'Notes'"),
        ("Sales", "row 5, column 'y': 'three' is not a number"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            fit(path, "y", sheet=sheet)


def test_a_missing_reader_is_named_by_its_own_package(tmp_path, monkeypatch):
    (tmp_path / "a.xlsx").write_bytes(SAVED["workbook"]())
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(StreamolsError, match=r"pip install python-calamine$"):
        fit(tmp_path / "a.xlsx", "y")


def test_a_gap_between_aligned_columns_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("x  z  y  w\n1  2  3  4\n5     6  7\n")
    with pytest.raises(StreamolsError, match="row 3: it has 3 cells, but there are 4"):
        fit(tmp_path / "a.txt", "y", missing="drop")


@pytest.mark.parametrize("writer", ["Parquet by pyarrow", "CSV"])
def test_the_names_of_folders_are_columns(tmp_path, writer):
    root = tmp_path / "run=3"
    data = DATA.assign(city=DATA.city.replace("Lima", "São Paulo/SP"))
    if writer == "CSV":
        for (city, n), rows in data.groupby(["city", "n"]):
            (folder := root / f"city={city.replace('/', '%2F')}" / f"n={n:02}").mkdir(parents=True)
            rows[["x", "y"]].to_csv(folder / "part.csv", index=False)
    else:
        data.to_parquet(root, partition_cols=["city", "n"], index=False)
    for source in root, root / "*/*/*", sorted(root.glob("*/*/*")):
        assert_fits(source, data)
        assert fit(source, "y", missing="drop").features == ["x", "n"]
    next(root.glob("*/n=*9/*")).write_text("x,y\nbad,cells,here\n")  # only its header is read
    assert_fits(root, data[data.n < 9], where="n < 9")
    (root / "stray.csv").write_text("x,y\n1,2\n")
    with pytest.raises(StreamolsError, match=r"stray\.csv has no column"):
        assert_fits(root, where="n < 9")


def tar(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


def database(path):
    connection = sqlite3.connect(path)
    DATA.to_sql("data", connection)
    connection.close()


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (lambda path: path.write_bytes(pickle.dumps(DATA)), "a Python pickle"),
        (lambda path: path.write_bytes(as_bytes(np.save, arr=np.eye(2))), "a numpy array"),
        (lambda path: pl.from_pandas(DATA).write_avro(path), "an Avro file"),
        (lambda path: path.write_text(DATA.to_html()), "an XML or HTML document"),
        (lambda path: OLS().save(path), "a saved model"),
        (lambda path: path.write_bytes(pa.compress(b"x,y", "lz4", asbytes=True)), ".*lz4 archive"),
        (lambda path: path.write_bytes(bytes(range(256))), "in no format that is read"),
        (tar, ".*tar"),
        (database, "a database"),
    ],
)
def test_another_format_is_named(tmp_path, save, name):
    save(tmp_path / "data")
    with pytest.raises(StreamolsError, match=f"data is {name}"):
        fit(tmp_path / "data", "y")
