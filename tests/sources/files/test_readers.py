"""The file readers, checked against Python's own `csv` and `json` and against values written by hand."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pytest

from streamols.errors import StreamolsError
from streamols.sources import parquet, streams, text
from streamols.sources.files import Files
from streamols.sources.options import ReadOptions

XY = {"x": "number", "y": "number"}
ROWS = [(0.5, 1.0), (1.0, 3.0), (2.0, 2.5), (3.0, 5.0)]
CLEAN = "x,y\n0.5,1\n1,3\n2,2.5\n3,5\n"
LINES = "".join(json.dumps({"x": x, "y": y}) + "\n" for x, y in ROWS)


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 200)
    monkeypatch.setattr(text, "_HEAD_BYTES", 100)


def batches(*paths, columns=XY, start=None, **options):
    return [batch for batch in Files(paths, ReadOptions(**options)).batches(columns, start) if batch]


def rows_of(batches, columns=XY):
    return [row for batch in batches for row in batch.frame.select(list(columns)).rows()]


def read(*paths, columns=XY, **options):
    return rows_of(batches(*paths, columns=columns, **options), columns)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": "x,y\r\n0.5,1\r1,3\n2,2.5\r\n3,5",
    "byte order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'x,y\n"0,5",1\n1,3\n2,"2,5"\n3,5\n',
    "spaces": CLEAN.replace(",", " , "),
    "title rows": "Report on y,\n,\n# made today\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\nx,y\n\n0.5,1\n  \n1,3\n,\n2,2.5\n3,5\n\n,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "capitals": CLEAN.upper(),
    "joined files": "x,y\n0.5,1\n1,3\nx,y\n2,2.5\n3,5\n",
    "inch marks": 'x,y,item\n0.5,1,5" nail\n1,3,bolt\n2,2.5,7" nail\n3,5,"a,\n""b"""\n',
    "zlib's magic": "item,y,x\nx^2,1,0.5\na,3,1\nb,2.5,2\nc,5,3\n",
    "json": LINES,
    "json with gaps": "\ufeff" + LINES.replace("\n", "\r\n \n"),
    "json with quoted numbers": LINES.replace("2.5", '"2.5"'),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(LINES.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": zstd(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_ordinary_forms_need_no_option(write, form):
    assert read(write(SAME[form])) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8.*encoding='utf-16'", {"encoding": "utf-16"}),
        (("Zürich\n" + CLEAN).encode("cp1252"), "not UTF-8", {"encoding": "cp1252"}),
        (CLEAN[4:], "no header.*names=", {"names": ["x", "y"]}),
        (CLEAN.replace(",", "   "), "separator=' '", {"separator": " "}),
        (CLEAN.replace("y\n", "y\nm,kg\n"), r"row 2, column 'x'.*skip_rows=\[2\]", {"skip_rows": [2]}),
        (CLEAN + "Source: us\n", r"row 6.*skip_rows=\[6\]", {"skip_rows": [6]}),
        ("// notes\n" + LINES, r"row 1: .*JSON object.*skip_rows=\[1\]", {"skip_rows": [1]}),
    ],
)
def test_the_option_that_a_message_names_mends_the_file(write, content, message, options):
    with pytest.raises(StreamolsError, match=message):
        read(write(content))
    assert read(write(content), **options) == ROWS


@pytest.mark.parametrize(
    ("content", "mark"),
    [
        ('x,y\n"1,234",1.5\n7,2\n', ","),
        ("x\ty\n1,234\t1.5\n7\t2\n", ","),
        ("x;y\n1.234;1,5\n7;2\n", "."),
        ("x;y\n1\u00a0234;1,5\n7;2\n", " "),
    ],
)
def test_thousands_are_never_guessed(write, content, mark):
    with pytest.raises(StreamolsError, match=f"row 2, column 'x'.*thousands='{mark}'"):
        read(write(content))
    assert read(write(content), thousands=mark) == [(1234, 1.5), (7, 2)]


def test_a_point_that_could_be_either_mark_is_refused(write):
    path = write("x;y\n1.234;5\n7;2\n")
    with pytest.raises(StreamolsError, match="decimals or thousands"):
        read(path)
    assert read(path, decimal=".")[0] == (1.234, 5)
    assert read(path, thousands=".")[0] == (1234, 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,yy\n1,2\n", "no column 'y'; did you mean 'yy'"),
        ("x,y,x\n1,2,3\n", "more than one column named 'x'"),
        ("x,y,z\n1,2,a\n3,1,200,b\n", "row 3: it has 4 cells, but there are 3"),
        ('x,y,z\n1,2,a\n3,4,"b\n5,6,c\n', "row 3: a quote opens here and is never closed"),
        ("x,y\n1,2\n3,true\n4,5\n", "row 3, column 'y': 'true' is not a number"),
        (LINES + '\n{"x": 1, "y": [2]}\n', "row 6, column 'y'"),
        (LINES + '{"x": 1, "y"', "row 5: .* is not one whole JSON object"),
        ('[{"x": 1, "y": 2}]', "one JSON document"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or cut short"),
        (zstd(CLEAN.encode())[:-3], "damaged or cut short"),
        (b"PAR1 and no more", "not a readable Parquet file"),
        (b"PK\x03\x04", "Excel workbook"),
    ],
)
def test_a_bad_file_gets_its_cause(write, content, message):
    with pytest.raises(StreamolsError, match=f"data.csv.*{message}"):
        read(write(content))


def test_missing_cells(write):
    tokens = ["", "NA", "NaN", "null", "?", ".", " NA ", '""', "-999"]
    path = write("x,y\n" + "".join(f"{token},1\n" for token in tokens) + "4,2\n")
    assert read(path, na_values=["-999"]) == [(None, 1)] * len(tokens) + [(4, 2)]
    path = write('{"x": 1, "y": NaN}\n{"y": 2}\n{"x": null, "y": "NA"}\n')
    assert read(path) == [(1, None), (None, 2), (None, None)]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_dirty_cell_a_million_rows_in_is_named(write, form):
    head, good, bad = {
        "csv": ("x,y\n", "1.25,2.5\n", "1,12o\n"),
        "jsonl": ("\n", '{"x":1,"y":2}\n', '{"x":1,"y":"12o"}\n'),
    }[form]
    with pytest.raises(StreamolsError, match=r"data.csv, row 1000002, column 'y': '12o' is not"):
        read(write(head + good * 1_000_000 + bad + good))


def test_a_dirty_first_cell_does_not_retype_its_column(write):
    path = write(",x,name,day,none,price,flag\n0,oops,a,2024-01-01,,$5,true\n1,2,b,2024-01-02,,$6,FALSE\n")
    assert Files([path]).describe(["x"]) == {
        "": None,
        "x": None,
        "name": "text",
        "day": "dates or times",
        "none": "empty in the first 2 rows",
        "price": None,
        "flag": None,
    }


@pytest.mark.parametrize(
    "last", ["Total,6.5,11.5", ",6.5,11.5", "TOTAL,1.625,11.5", "Summe,,11.5", "Total,Total,11.5"]
)
@pytest.mark.parametrize("after", ["", "\n\n,,\n"])
def test_a_row_of_totals_is_named_and_left_out(write, caplog, last, after):
    assert read(write("k,x,y\na,0.5,1\nb,1,3\nc,2,2.5\nd,3,5\n" + last + after)) == ROWS
    assert "row 6 holds the column totals" in caplog.text


def test_rows_that_only_resemble_totals_are_kept(write, small_blocks):
    assert len(read(write("x,y\n1,2\n2,4\n3,6\n"))) == 3
    assert len(read(write("x,y\n0,0\n1,1\n0,5\n1,6\n"))) == 4
    assert len(read(write("k,x,y\nBP,1,2\nEni,2,4\nShell,2,5\nTotal,3,1\n"))) == 4
    assert len(read(write(CLEAN + "6.5,11.5\n"), keep_totals=True)) == 5
    doubling = [1, *(2**i for i in range(50))]  # every block ends in a row that equals the sum above it
    path = write("x,y\n" + "".join(f"{v},{v}\n" for v in doubling) + "7,7\n")
    assert [x for x, _ in read(path)] == [*doubling, 7]


def test_keys_have_one_spelling(write):
    columns = {"k": "label"}
    assert read(write("k\nZürich\n Zu\u0308rich \nNA\n"), columns=columns) == [("Zürich",)] * 2 + [(None,)]
    assert read(write("k\n10\n9\n"), columns=columns) == [(10,), (9,)]
    assert read(write("k\n007\n7\n"), columns=columns) == [("007",), ("7",)]
    path = write("k\n" + "1\n" * 3000 + "A1\n")
    with pytest.raises(StreamolsError, match=r"row 3002.*text=\['k'\]"):
        read(path, columns=columns)
    assert read(path, columns=columns, text=["k"])[-2:] == [("1",), ("A1",)]


@pytest.mark.parametrize("other", ["North", "north.", "ｎｏｒｔｈ"])
def test_keys_that_look_alike_are_named(write, caplog, other):
    assert len(set(read(write(f"k\nnorth\nsouth\n{other}\n"), columns={"k": "label"}))) == 3
    assert repr(other) in caplog.text
    assert "south" not in caplog.text


def test_times(write):
    def times(*cells, **options):
        return [t for (t,) in read(write("\n".join(["t", *cells])), columns={"t": "time"}, **options)]

    day = datetime(2024, 2, 1)
    assert times("2024-02-01", "2024-02-01 00:00", "2024-02-01T00:00:00.0") == [day] * 3
    assert times("2024-02-01T00:00:00Z", "2024-02-01 02:00:00+02:00") == [day.replace(tzinfo=UTC)] * 2
    assert times("01/02/2024", time_format="%d/%m/%Y") == [day]
    assert times("1700000000500", time_format="ms") == [1700000000.5]
    for cells, message in [
        (["01/02/2024"], "time_format="),
        (["1700000000500"], "time_format='ms'"),
        (["2024-02-01T00:00:00Z"] * 2 + ["2024-02-01T00:00:00"], "row 4.*mixes"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            times(*cells)


def test_files_of_any_format_are_matched_by_name(write, tmp_path):
    write("y,x\n", "set [1]/0.csv")
    write("y,x\n1,0.5\n", "set [1]/a.csv")
    write('{"x": 1, "z": 0, "y": 3}', "set [1]/b.jsonl")
    write("", "set [1]/_SUCCESS")
    pl.DataFrame({"y": [2.5, 5], "x": [2, 3]}).write_parquet(tmp_path / "set [1]/c.parquet")
    assert read(tmp_path / "set [1]") == ROWS
    assert read(tmp_path / "*/*.parquet", tmp_path / "set [1]/c.parquet") == ROWS[2:]
    with pytest.raises(StreamolsError, match=r"d.csv has no column 'y'"):
        read(tmp_path / "set [1]", write("x,z\n1,2\n", "d.csv"))
    with pytest.raises(StreamolsError, match="no file matches"):
        read(tmp_path / "*.tsv")


def test_parquet_keeps_its_text_and_may_be_compressed_whole(write):
    stored = io.BytesIO()
    pl.DataFrame({"k": ["NA", "01"], "x": ["1.5", "2"]}).write_parquet(stored)
    path = write(gzip.compress(stored.getvalue()))
    assert read(path, columns={"k": "label", "x": "number"}) == [("NA", 1.5), ("01", 2)]


def test_an_endless_row_is_refused(write, small_blocks, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 2000)
    with pytest.raises(StreamolsError, match="quote left open"):
        read(write('x,y,z\n1,2,a\n1,2,"b\n' + "1,2,c\n" * 2000))


@pytest.mark.parametrize("seed", range(30))
def test_any_cut_into_blocks_and_any_resumption_agree_with_the_csv_module(write, small_blocks, seed):
    rng = random.Random(seed)
    notes = rng.sample(["a", "", '"b,c"', '"d\ne"', '"f ""g"""', '5" nail', "é", '"\n\n"', ' "h,i"'], 3)
    ends = rng.sample(["\n", "\n", "\n", "\r\n", "\r\n", "\n\n", "\r"], 2)
    numbers = rng.sample(["NA", "", "1e3", " 2", "3 ", '"4"'], 2)
    lines = [
        f"{rng.choice(notes)},{i},{rng.choice([*numbers, rng.random(), rng.random()])},{rng.choice(notes)}"
        for i in range(150)
    ]
    content = "a,x,y,b\n" + "".join(line + rng.choice(ends) for line in lines)
    records = enumerate(csv.reader(io.StringIO(content, newline=""), skipinitialspace=True), 1)
    expected = {
        row: (float(cells[1]), None if cells[2] in ("", "NA") else float(cells[2]))
        for row, cells in records
        if row > 1 and cells
    }
    encoding = rng.choice(["utf-8", "utf-8", "utf-16"])
    path = write(rng.choice([bytes, gzip.compress])(content.encode(encoding)))
    whole = batches(path, encoding=encoding)
    assert rows_of(whole) == list(expected.values())
    assert [row for batch in whole for row in batch.rows] == list(expected)
    cut = rng.randrange(len(whole))
    rest = batches(path, start=json.loads(json.dumps(whole[cut].position)), encoding=encoding)
    assert rows_of(whole[: cut + 1] + rest) == list(expected.values())
    assert [row for batch in whole[: cut + 1] + rest for row in batch.rows] == list(expected)


def test_parquet_resumes_at_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_SLICE_CELLS", 140_000)
    frame = pl.select(x=pl.int_range(300_000), y=-pl.int_range(300_000))
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=100_000)
    first, *later = batches(tmp_path / "a.parquet")
    rest = batches(tmp_path / "a.parquet", start=first.position)
    assert later
    assert pl.concat(batch.frame for batch in [first, *rest]).equals(frame)
