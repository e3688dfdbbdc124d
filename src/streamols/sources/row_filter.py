"""`where`: a condition on each row, in SQL or as a polars expression.

polars parses it, but would compare a date with a number, wrap an integer around, and take NaN for a large number. So
its tree is rebuilt here for the types of the columns, and what has no clear meaning is refused.
"""

import io
import json
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from ..errors import DataError, StreamolsError
from ..inputs.tables import Table
from ..inputs.times import ISO_OFFSET, read_times
from ..inputs.values import Data
from ..provenance import Notes
from . import spellings
from .column_names import QuotedName
from .key_cells import as_text, labelled, note_missing_words, text_keys
from .read_options import MISSING, PLAIN_NUMBER, UNITS, ReadOptions
from .scan import Summable
from .source import TEXT, TIMES, Columns, SourceBatch
from .spellings import SAMPLE_ROWS, ZONED_TIMES, Cells, polars_column

# polars runs a subquery as it parses, and a subquery can read any file. So outside plain quotes there may be
# no query, and nothing that could hide one: no comment, and no other kind of quoting.
_QUOTED = re.compile(r"""(?<!\w)('[^']*(?<!\\)'|"[^"]*(?<!\\)")""")
_FORBIDDEN = re.compile(
    r"""['"`$#\\]|--|//|/\*|\bselect\b|\(\s*(from|with|table|values)\b|\b(over|columns)\s*\(""", re.IGNORECASE
)
# What people write in pandas, R and Stata, and the SQL for it. A NUL stands for whatever was in quotes.
_WORD = r"(-?[\w.\0]+)"
_NULL = r"(?:(?i:null|nan)|None|NA|np\.nan)\b|\.(?!\d)"
_HABITS = {
    r"\s*(?:&&|(?<![\s)&])\s*&|&(?!\s*\())\s*": " and ",
    r"\s*(?<!\|)(?:(?<![\s)|])\s*\|(?!\|)|\|(?!\s*[(|]))\s*": " or ",
    r"(^|\(|\band\b|\bor\b|[&|])(\s*)[!~](?!=)\s*": r"\1\2not ",
    r"~=": "<>",
    rf"{_WORD}\s*([<>]=?)\s*{_WORD}\s*([<>]=?)": r"\1 \2 \3 and \3 \4",
    rf"\s*(?:(?:!=|<>)\s*(?:{_NULL})|<\s*\.(?!\d))": " is not null",
    rf"\s*(?<![<>])==?\s*(?:{_NULL})": " is null",
    rf"\b(?:is\.na|missing|mi)\({_WORD}\)": r"(\1 is null)",
    r"\.is_?(?:na|null)\(\)": " is null",
    r"\.(?:notna|notnull|is_not_null)\(\)": " is not null",
    r"\s*(?:%in%\s*c\((.*?)\)|\bin\s*\[(.*?)\]|\.is_?in\(\[(.*?)\]\))": r" in (\1\2\3)",
    rf"\binlist\({_WORD},\s*": r"\1 in (",
    rf"\binrange\({_WORD},\s*{_WORD},\s*{_WORD}\)|{_WORD}\.between\({_WORD},\s*{_WORD}\)": (
        r"\1\4 between \2\5 and \3\6"
    ),
    rf"{_WORD}\s*(?:\^|\*\*)\s*{_WORD}": r"power(\1, \2)",
    r"\blog\((?=[^,()]*\))": "ln(",
    r"`([^`]*)`": r'"\1"',
}
_EQUALITIES: dict[str, Data] = {"Eq": operator.eq, "NotEq": operator.ne}
_EQUALITIES |= {"EqValidity": pl.Expr.eq_missing, "NotEqValidity": pl.Expr.ne_missing}
_COMPARISONS = _EQUALITIES | {"Lt": operator.lt, "LtEq": operator.le, "Gt": operator.gt, "GtEq": operator.ge}
_LOGIC = {"And": operator.and_, "Or": operator.or_, "Not": operator.invert}
_ARITHMETIC = {"Plus": operator.add, "Minus": operator.sub, "Multiply": operator.mul}
_ARITHMETIC |= {"Divide": operator.truediv}  # in SQL, 1 / 2 may be 0
_NULL_TESTS = {"IsNull": pl.Expr.is_null, "IsNotNull": pl.Expr.is_not_null}
_NULL_TESTS |= {"IsNan": pl.Expr.is_null, "IsNotNan": pl.Expr.is_not_null}
_OF_ONE_TYPE = {*_COMPARISONS, "IsBetween", "Coalesce", "FillNull", "MaxHorizontal", "MinHorizontal"}
_SQL_NAMES = {"Mul": "Multiply", "Div": "Divide"}
_OPERANDS = {"BinaryExpr": ("left", "right"), "Ternary": ("predicate", "truthy", "falsy"), "Cast": ("expr",)}
_OTHER_ROWS = "it depends on other rows than the one at hand"
_NUMBER, _TIME, _LENGTH = "a number", "a date or time", "a length of time"


class _Unusable(Exception):
    """Why a condition is refused."""


class _Node(NamedTuple):
    """One operation of a polars expression. `tree` is its JSON, and `op` is polars' name for it."""

    op: str
    operands: list["_Node"]
    tree: Data

    def expression(self, operands: list[pl.Expr] | None = None) -> pl.Expr:
        """As it was written, or with other operands."""
        ((kind, body),) = self.tree.items()
        if operands:
            trees = list(map(_tree_of, operands))
            body = body | (
                {"input": trees} if kind == "Function" else dict(zip(_OPERANDS[kind], trees, strict=True))
            )
        elif kind == "Literal" and isinstance(number := body.get("Dyn", {}).get("Float"), float):
            return pl.lit(number)  # Python reads every digit
        return pl.Expr.deserialize(io.StringIO(json.dumps({kind: body})), format="json")

    def walk(self) -> Iterator["_Node"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def conjuncts(self) -> list["_Node"]:
        return [part for each in self.operands for part in each.conjuncts()] if self.op == "And" else [self]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node.tree["Column"] for node in self.walk() if node.op == "Column"))


def _tree_of(expression: pl.Expr) -> Data:
    return json.loads(expression.meta.serialize(format="json"))


def _parsed(tree: Data) -> _Node:
    """The nodes of an expression's JSON, each of which must work on one row at a time."""
    kind, body = next(iter((tree if isinstance(tree, dict) else {tree: {}}).items()))
    if kind == "Literal" and body.get("Dyn") == {"Float": None}:
        raise _Unusable("it has inf or NaN; use is_finite(), or is_null() for NaN, which is missing")
    if kind in ("Column", "Literal"):
        return _Node(kind, [], tree)
    if kind == "Alias":
        return _parsed(body[0])
    if kind in _OPERANDS:
        return _Node(body.get("op", kind), [_parsed(body[key]) for key in _OPERANDS[kind]], tree)
    if kind != "Function":
        raise _Unusable(f"{_OTHER_ROWS}, or may do")
    names = re.findall(r'"(?!Sql"|Binary"|Boolean")([A-Z]\w*)"', json.dumps(body["function"]))
    node = _Node(_SQL_NAMES.get(names[0], names[0]), list(map(_parsed, body["input"])), tree)
    if node.op not in ("IsIn", *_LOGIC) and "Sql" not in body["function"]:  # SQL's operators need no proof
        alone = node.expression(
            [pl.col("x") if each.columns else each.expression() for each in node.operands]
        ).meta
        if not alone.is_row_separable() or (node.columns and not alone.is_length_preserving()):
            raise _Unusable(_OTHER_ROWS)
    return node


def _from_sql(text: str) -> pl.Expr:
    pieces = _QUOTED.split(text)  # every other one is in quotes

    def unmasked(sql: str) -> str:
        return re.sub(r"\0(\d+)\0", lambda found: pieces[int(found[1])], sql)

    def untyped(found: re.Match[str]) -> str:
        """polars would drop a timestamp's offset, and take the times in a list for dates. Plain text is read later."""
        is_lossy = re.search(r"[(,]\s*\0", found[0]) or re.search(ISO_OFFSET, unmasked(found[0]).rstrip("')"))
        return re.sub(r"(?i)\b(date|timestamp)\s+", "", found[0]) if is_lossy else found[0]

    meant = bare = "".join(
        f"\0{i}\0" if i % 2 else piece.replace("\0", "#") for i, piece in enumerate(pieces)
    )
    for habit, sql in _HABITS.items():
        meant = re.sub(habit, sql, meant)
    if meant != bare:
        raise _Unusable(f"in SQL that is: {unmasked(meant.replace('==', '='))}")
    if found := _FORBIDDEN.search(bare):
        raise _Unusable(f"it must be a plain condition on one row, so it cannot have {found[0]!r} there")
    return pl.sql_expr(unmasked(re.sub(r"(?i)\bin\s*\([^()]*\)|\btimestamp\s+\0\d+\0", untyped, bare)))


def _family(dtype: pl.DataType) -> str:
    if dtype.is_numeric() or dtype == pl.Boolean:
        return _NUMBER
    families = {
        pl.String: TEXT,
        pl.Date: _TIME,
        pl.Datetime: _TIME,
        pl.Duration: _LENGTH,
        pl.Time: "a time of day",
    }
    return families.get(dtype.base_type(), str(dtype))


def _zone(dtype: pl.DataType) -> str | None:
    return getattr(dtype, "time_zone", None)


def _plain(values: Data, dtype: pl.DataType) -> Data:
    """A series or an expression, with categories as text and decimals as numbers."""
    if isinstance(dtype, pl.Decimal):  # through text, since polars' own cast may round twice
        return values.cast(pl.String).cast(pl.Float64 if dtype.scale else pl.Int128)
    return values.cast(pl.String) if dtype in (pl.Categorical, pl.Enum) else values


def _value_of(constant: pl.Expr) -> pl.Series:
    """Its one value, or those of its list."""
    values = pl.select(constant).to_series()
    values = pl.Series(values[0]) if values.dtype == pl.List else values
    return _plain(values, values.dtype)


def _literal(value: pl.Series) -> pl.Expr:
    return pl.lit(value.to_physical()[0]).cast(value.dtype) if value.dtype.is_temporal() else pl.lit(value[0])


def _as_times(texts: pl.Series, pattern: str | None) -> pl.Series:
    """Text in a condition is ISO 8601, or else in the time format."""
    times = read_times(texts)
    return read_times(texts, pattern) if pattern and times.count() < texts.count() else times


class _Compiler:
    """Builds a condition for columns of given types. The times in `zoneless` had offsets from UTC, but no zone."""

    def __init__(self, schema: Mapping[str, pl.DataType], pattern: str | None, zoneless: set[str]) -> None:
        self._empty, self._pattern, self._zoneless = pl.DataFrame(schema=schema), pattern, zoneless

    def type_of(self, expression: pl.Expr) -> pl.DataType:
        return self._empty.select(expression).dtypes[0]

    def truth(self, expression: pl.Expr) -> pl.Expr:
        if self.type_of(expression) not in (pl.Boolean, pl.Null):
            raise _Unusable("it is no condition, such as x > 0, or a part of it is none")
        return expression.cast(pl.Boolean) if self.type_of(expression) == pl.Null else expression

    def build(self, node: _Node) -> pl.Expr:
        if not node.operands:
            dtype = self.type_of(leaf := node.expression())
            return (
                _literal(_value_of(leaf))
                if node.op == "Literal" and dtype.is_decimal()
                else _plain(leaf, dtype)
            )
        operands = list(map(self.build, node.operands))
        try:
            dtype = self.type_of(built := self._applied(node, operands))
        except pl.exceptions.PolarsError:
            # A column of nothing has no type yet, and suits any use.
            if all(self.type_of(operand) != pl.Null for operand in operands):
                raise
            return pl.lit(None)
        return built.fill_nan(None) if dtype.is_float() and node.columns else _plain(built, dtype)

    def _applied(self, node: _Node, operands: list[pl.Expr]) -> pl.Expr:
        op, types = node.op, list(map(self.type_of, operands))
        families = set(map(_family, types))
        if op in _LOGIC:
            return _LOGIC[op](*map(self.truth, operands))  # type: ignore[operator]
        if op == "IsIn" and not (node.operands[1].columns and types[1].is_nested()):
            return self._is_in(*operands)
        if (
            op in _COMPARISONS
            and any(each.op in _COMPARISONS for each in node.operands)
            and set(types)
            - {
                pl.Boolean,
                pl.Null,
            }
        ):
            raise _Unusable(
                "one comparison follows another; join them with `and` or `or`, as in 0 < x and x < 3"
            )
        if op == "Plus" and any(
            n.op == "Cast" and self.type_of(self.build(n.operands[0])) == pl.Boolean
            for n in node.operands
            if TEXT in families
        ):
            raise _Unusable("it joins a condition to text")
        if op in ("Plus", "Minus") and _NUMBER in families and families & {_TIME, _LENGTH}:
            raise _Unusable("it adds a time and a number; write a length of time as interval '2 days'")
        if op in _OF_ONE_TYPE or (op == "Minus" and _TIME in families and _LENGTH not in families):
            operands = self._aligned(operands)
        elif op == "Ternary":
            operands = [self.truth(operands[0]), *self._aligned(operands[1:])]
        elif op in (*_ARITHMETIC, "Abs", "Negate", "Pow", "Rem", "Modulus") and all(
            dtype.is_integer() or dtype == pl.Boolean for dtype in types
        ):
            operands = [operand.cast(pl.Int128) for operand in operands]  # polars would wrap around
        elif types[0] == pl.Date and (
            op in _ARITHMETIC or "OffsetBy" in str(node.tree.get("Function", {}).get("function"))
        ):
            operands[0] = operands[0].cast(pl.Datetime)  # a date would drop the hours that are added to it
        elif op == "Cast" and types[0].is_float():
            operands = [operands[0].fill_nan(None)]
        function: Data = (_COMPARISONS | _ARITHMETIC | _NULL_TESTS).get(op)
        return function(*operands) if function else node.expression(operands)

    def _is_in(self, tested: pl.Expr, listed: pl.Expr) -> pl.Expr:
        if listed.meta.root_names():
            raise _Unusable(_OTHER_ROWS)
        if (dtype := self.type_of(tested)) == pl.Null:
            return tested
        values = self._like(_value_of(listed), tested)
        self._check_comparable([tested, pl.lit(None, values.dtype)])
        held = values.cast(dtype, strict=False)  # a value that the column cannot hold matches no row
        return tested.is_in(held.filter(held.cast(values.dtype, strict=False) == values).implode())

    def _aligned(self, operands: list[pl.Expr]) -> list[pl.Expr]:
        """Operands that are to be compared, in one type. That of the columns prevails over that of the constants."""
        typed = [operand for operand in operands if self.type_of(operand) != pl.Null]
        if len(typed) < 2:
            return operands
        leader = max(
            typed,
            key=lambda e: (bool(e.meta.root_names()), bool(_zone(t := self.type_of(e))), t != pl.String),
        )
        operands = [
            e if e.meta.root_names() else _literal(self._like(_value_of(e), leader)) for e in operands
        ]
        family, types = self._check_comparable(operands), set(map(self.type_of, operands)) - {pl.Null}
        if len(types) > 1 and family == _TIME:
            return [self._in_zone(operand, self.type_of(operand), leader) for operand in operands]
        is_mixed = len(types) > 1 and pl.Boolean in types
        return [e.cast(pl.Int8) if is_mixed and self.type_of(e) == pl.Boolean else e for e in operands]

    def _like(self, values: pl.Series, leader: pl.Expr) -> pl.Series:
        """Constants, as near as they can be to the type of what they are compared with."""
        dtype = self.type_of(leader)
        if dtype == pl.Float32 and values.dtype.is_numeric():
            return values.cast(dtype)
        if dtype == pl.Time and values.dtype == pl.String:
            return values.str.to_time()
        if _family(dtype) != _TIME or _family(values.dtype) not in (TEXT, _TIME):
            return values
        times = _as_times(values, self._pattern) if values.dtype == pl.String else values
        if (times := self._in_zone(times, times.dtype, leader)).count() < values.count():
            unread = values.filter(times.is_null() & values.is_not_null())[0]
            raise _Unusable(f"'{unread}' is no time there; write times as '2025-01-31' or '2025-01-31 09:30'")
        held = times.cast(dtype, strict=False)
        return held if held.cast(times.dtype).equals(times) else times

    def _in_zone(self, times: Data, dtype: pl.DataType, leader: pl.Expr) -> Data:
        """A series or an expression of times, in the leader's zone. A time with no zone is on the leader's clock."""
        zone, names = _zone(self.type_of(leader)), leader.meta.root_names()
        if _zone(dtype) and zone:
            return times.dt.cast_time_unit("us").dt.convert_time_zone(zone)
        if _zone(dtype) or (zone and self._zoneless.intersection(names)):
            raise _Unusable(
                "it compares times that have a zone or an offset from UTC with times that have none"
            )
        times = times.cast(pl.Datetime("us"))
        return times.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null") if zone else times

    def _check_comparable(self, operands: list[pl.Expr]) -> str | None:
        """The one family of the operands' types."""
        found = {_family(dtype): e for e in operands[::-1] if (dtype := self.type_of(e)) != pl.Null}
        if len(found) < 2:
            return next(iter(found), None)
        named = (
            f"{family} ({name!r})" if (name := "".join(e.meta.root_names()[:1])) else family
            for family, e in found.items()
        )
        raise _Unusable(
            f"it compares values of different types, {' and '.join(reversed(list(named)))}; write 7, 'text', "
            "'2025-01-31' or interval '2 days', as the column has. `text=` reads a file's column as text"
        )


class Where:
    """A condition, and how it reads the columns that it names."""

    def __init__(self, condition: str | pl.Expr) -> None:
        self.text = str(condition)
        # By column: the text that it is compared with, and each use of it.
        self.texts: dict[str, list[str]] = defaultdict(list)
        self._uses: dict[str, set[str]] = defaultdict(set)
        with self._explained():
            self._root = _parsed(_tree_of(_from_sql(condition) if isinstance(condition, str) else condition))
            self.columns = [
                QuotedName(n) if f'"{n}"' in self.text and isinstance(condition, str) else n
                for n in self._root.columns
            ]
            if not self.columns:
                raise _Unusable("it names no column; text goes in 'single quotes', and a name in \"double\"")
            for node in self._root.walk():
                self._note_uses(node)
        self._kinds: dict[str, str] = {}
        self._zoneless: set[str] = set()
        self._noted: set[tuple[str, str]] = set()
        self._compiled: dict[str, pl.Expr] = {}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (_Unusable, pl.exceptions.PolarsError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            cause += f". In SQL, || joins text; for either: {self.text.replace('||', 'or')}" * (
                "||" in self.text
            )
            raise StreamolsError(f"cannot use `where={self.text!r}`: {cause}") from None

    def _note_uses(self, node: _Node) -> None:
        """A cell of a CSV file has no type, so what a condition does with its column helps to read it."""
        names = [each.tree["Column"] for each in node.operands if each.op == "Column"]
        if not names:
            return
        uses, texts = {"tested" if node.op in _NULL_TESTS else "valued"}, list[str]()
        if node.op == "StringExpr" or node.tree.get("Cast", {}).get("dtype") == {"Literal": "String"}:
            uses.add("searched")
        elif node.op == "TemporalExpr":
            uses.add("timed")
        elif node.op in (*_OF_ONE_TYPE, "IsIn", "Minus"):
            uses |= set() if node.op in (*_EQUALITIES, "IsIn") else {"ordered"}
            for values in (_value_of(each.expression()) for each in node.operands if not each.columns):
                uses |= {"timed"} if _family(values.dtype) == _TIME else set()
                texts += values.drop_nulls().to_list() if values.dtype == pl.String else []
                uses |= {"instant"} if _zone(values.dtype) else set()
        if any(re.search(ISO_OFFSET, text) for text in texts) or len(node.columns) > 1:
            uses.add("instant")
        for name in names:
            self._uses[name] |= uses
            self.texts[name] += texts

    def reads_text(self, name: str) -> bool:
        return bool(self.texts[name]) or "searched" in self._uses[name]

    def _reads_times(self, name: str, options: ReadOptions) -> bool:
        texts = pl.Series(self.texts[name], dtype=pl.String)
        return "timed" in self._uses[name] or (
            len(texts) > 0 and not _as_times(texts, options.time_pattern).has_nulls()
        )

    def _expression(self, schema: Mapping[str, pl.DataType], options: ReadOptions) -> pl.Expr:
        if (key := repr(schema)) not in self._compiled:
            with self._explained():
                compiler = _Compiler(schema, options.time_pattern, self._zoneless)
                self._compiled[key] = compiler.truth(compiler.build(self._root))
        return self._compiled[key]

    def pushed(
        self, schema: Mapping[str, pl.DataType], options: ReadOptions, roles: Columns
    ) -> pl.Expr | None:
        """A filter on stored columns that keeps at least the rows that hold, if those are compared just as stored."""
        is_read = (
            name in options.text
            or (dtype == pl.String and (roles[name] not in ("label", "copy") or "timed" in self._uses[name]))
            or (options.time_format and not dtype.is_temporal() and self._reads_times(name, options))
            or (options.time_pattern and dtype == pl.String)
            for name, dtype in schema.items()
        )
        if options.na_values or any(is_read):
            return None
        self._expression(schema, options)  # which says what is wrong, if anything is
        compiler, parts = _Compiler(schema, options.time_pattern, set()), self._root.conjuncts()
        # To polars NaN is a value, and to us it is missing, so those rows are decided later.
        undecided = (
            [pl.col(name).is_nan() for name in part.columns if schema[name].is_float()] for part in parts
        )
        return pl.all_horizontal(
            pl.any_horizontal(compiler.truth(compiler.build(part)), *rows)
            for part, rows in zip(parts, undecided, strict=True)
        )

    def holds(self, cells: Cells, roles: Columns) -> pl.Series:
        """For each row. It does not hold where a value that it needs is missing."""
        columns = (self._read(cells.frame[name], cells, roles.get(name, "copy")) for name in self.columns)
        values = pl.DataFrame(
            [c if c.count() else pl.Series(c.name, [None] * len(c)) for c in columns]
        ).fill_nan(None)
        condition = self._expression(values.schema, cells.options)
        with self._explained():
            return values.with_columns(condition.alias("\0"))["\0"].fill_null(False)

    def _read(self, column: pl.Series, cells: Cells, role: str) -> pl.Series:
        """A column as it is compared."""
        name, options, form = column.name, cells.options, cells.form_of(column.name)
        column = (
            labelled(column, cells.labels[name]) if name in cells.labels and self.reads_text(name) else column
        )
        column = as_text(column) if column.dtype == pl.Object or name in options.text else column
        column = _plain(column, column.dtype)
        has_format = (
            options.time_format and not column.dtype.is_temporal() and self._reads_times(name, options)
        )
        if column.dtype == pl.String or (has_format and options.time_pattern):
            column = as_text(column)
            is_spelt = form in spellings.SPELT or role not in ("label", "copy")
            kind = self._kinds.get(name) or self._kind(column, form, is_spelt, options)
            self._kinds |= {name: kind} if kind else {}
            if kind == TEXT:
                return self._text(column, cells)
            if kind == ZONED_TIMES and "instant" not in self._uses[name]:  # each is on its own clock
                column, kind = column.str.strip_chars().str.replace(ISO_OFFSET, "$1"), TIMES
            self._zoneless |= {name} if kind == ZONED_TIMES else set()
            # A float would take a long identifier for its neighbours.
            is_whole = kind != TIMES and (whole := spellings.whole_numbers(column)).count() == column.count()
            column = spellings.typed(whole if is_whole else column, cells, {name: kind} if kind else {})
        column = spellings.without_numbers(column, options)
        if has_format and options.time_format in UNITS and column.dtype.is_numeric():
            return (spellings.seconds(column, cells) * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
        return column

    def _text(self, column: pl.Series, cells: Cells) -> pl.Series:
        """Text is read as keys are, but a word such as NA is not missing if the condition names it."""
        name, form, texts = column.name, cells.form_of(column.name), self.texts[column.name]
        is_verbatim = name in cells.options.text or not set(MISSING[1:]).isdisjoint(texts)
        text, words = text_keys(column, form, cells.options, is_verbatim)
        if self.reads_text(name):
            note_missing_words(name, words, self._noted)
        has_point = is_verbatim or form not in spellings.SPELT or any(each.endswith(".0") for each in texts)
        return (
            text if has_point or "searched" in self._uses[name] else text.str.replace(r"^(-?\d+)\.0$", "$1")
        )

    def _kind(self, column: pl.Series, form: str, is_spelt: bool, options: ReadOptions) -> str | None:
        """What to read a column of text as. Unless it `is_spelt`, as a CSV's numbers are, it was stored as text."""
        name, uses, texts = column.name, self._uses[column.name], self.texts[column.name]
        if name in options.text or "searched" in uses or uses == {"tested"}:
            return TEXT
        if form == "typed" and not (is_spelt or options.time_pattern or "timed" in uses):
            return TEXT
        sample = column.drop_nulls().head(SAMPLE_ROWS)
        kind, reads_times = spellings.kind_of(sample, options), self._reads_times(name, options)
        if reads_times and options.time_pattern and read_times(sample, options.time_pattern).count():
            return TIMES
        if kind in (TIMES, ZONED_TIMES):
            return kind if reads_times or "ordered" in uses or not texts else TEXT
        if not is_spelt or any(re.match(r"0\d", text) or text in MISSING for text in texts):
            return TEXT
        if texts and "ordered" not in uses and not reads_times:  # such as zip = '10001', or code <> 'other'
            has_words = spellings.numbers(column, options).count() < column.count()
            return TEXT if has_words or all(map(PLAIN_NUMBER.fullmatch, texts)) else kind
        return kind

    def chosen(self, batch: SourceBatch, options: ReadOptions) -> tuple[SourceBatch, np.ndarray]:
        """The rows of a caller's frame for which it holds, and their places in the batch."""
        table = Table(batch.frame)
        values = pl.DataFrame([polars_column(name, table.column(name)) for name in self.columns])
        cells = Cells(spellings.numbered(values), "typed", options, {}, 1)
        kept = self.holds(cells, {}).arg_true().to_numpy().astype(np.intp)
        for row, (column, problem) in sorted(cells.flaws.items()):
            raise DataError(problem, column, row)
        return replace(batch, frame=table.take(kept).data, rows=np.asarray(batch.rows)[kept].tolist()), kept


def compared_columns(where: str | pl.Expr | None) -> list[str]:
    return [] if where is None else Where(where).columns


@dataclass
class Filtered:
    """A consumer of frames that passes on only the rows for which a condition holds."""

    consumer: Summable
    where: Where

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.where.columns, "copy"), **self.consumer.columns}

    @property
    def position(self) -> Notes:
        return self.consumer.position

    def take(self, batch: SourceBatch) -> None:
        batch, kept = self.where.chosen(batch, ReadOptions())
        try:
            if len(kept):
                self.consumer.take(batch)
        except DataError as error:
            raise DataError(
                error.problem, error.column, None if error.row is None else kept[error.row]
            ) from None

    def blank(self) -> Self:
        return replace(self, consumer=self.consumer.blank())

    def to_bytes(self) -> bytes:
        return self.consumer.to_bytes()

    def add(self, result: bytes) -> None:
        self.consumer.add(result)
