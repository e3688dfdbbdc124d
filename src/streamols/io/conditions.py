"""A condition, in SQL or as a polars expression, rebuilt for the types of its columns.

polars parses it, but would compare a date with a number, wrap an integer around, and take NaN for a large number. So
its tree is built again here, and what has no clear meaning is refused.
"""

import io
import json
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ..data.categories import ordered_levels
from ..data.times import ISO_OFFSET, read_times
from ..data.values import Data
from .source import TEXT

# polars runs a subquery as it parses, and a subquery can read any file. So outside plain quotes there may be
# no query, and nothing that could hide one: no comment, and no other kind of quoting.
_QUOTED = re.compile(r"""(?<!\w)('[^']*(?<!\\)'|"[^"]*(?<!\\)")""")
_FORBIDDEN = re.compile(
    r"""['"`$#\\]|--|//|/\*|\bselect\b|\(\s*(from|with|table|values)\b|\b(over|columns)\s*\(""", re.IGNORECASE
)
# What people write in pandas, R and Stata, and the SQL for it. A NUL stands for whatever was in quotes.
_WORD = r"(-?[\w.\0]+)"
_NULL = r"(?:(?i:null|nan)|None|NA|np\.nan)\b|\.(?!\d)"
# (m & 4) <> 0 and m & 4 = 4 test bits, and are no habit.
_BIT_TEST = re.compile(
    rf"(?<=\()\s*{_WORD}\s*[&|]\s*{_WORD}\s*(?=\)\s*[<>=!])"
    rf"|(?:^|(?<=\()|\b(?:and|or|not)\b)\s*{_WORD}\s*[&|]\s*\d+\s*(?=[<>=!]+\s*\d)",
    re.IGNORECASE,
)
_HABITS = {
    r"\s*(?:&&|(?<![\s)&])\s*&|&(?!\s*\())\s*": " and ",
    r"\s*(?<!\|)(?:(?<![\s)|])\s*\|(?!\|)|\|(?!\s*[(|]))\s*": " or ",
    r"(^|\(|\band\b|\bor\b|[&|])(\s*)[!~](?!=)\s*": r"\1\2not ",
    r"~=": "<>",
    r"\.str\.contains\((\0\d+\0)\)": r" ~ \1",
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
_FUNCTIONS: dict[str, Data] = {**_COMPARISONS, **_LOGIC, **_ARITHMETIC, **_NULL_TESTS}
_MAY_OVERFLOW = {*_ARITHMETIC, "Abs", "Negate", "Pow", "Rem", "Modulus"}
_FILLS, _EXTREMES = {"Coalesce", "FillNull"}, {"MaxHorizontal", "MinHorizontal"}
_ORDERINGS = {*(_COMPARISONS.keys() - _EQUALITIES.keys()), "IsBetween", *_EXTREMES}
_OF_ONE_TYPE = {*_EQUALITIES, *_ORDERINGS, *_FILLS}
_SQL_NAMES = {"Mul": "Multiply", "Div": "Divide", "EqMissing": "EqValidity"}
_OPERANDS = {"BinaryExpr": ("left", "right"), "Ternary": ("predicate", "truthy", "falsy"), "Cast": ("expr",)}
_OTHER_ROWS = "it depends on other rows than the one at hand"
_NUMBER, _TIME, _LENGTH = "a number", "a date or time", "a length of time"
_FAMILIES: dict[Data, str] = {pl.Boolean: _NUMBER, pl.String: TEXT, pl.Date: _TIME, pl.Datetime: _TIME}
_FAMILIES |= {pl.Duration: _LENGTH, pl.Time: "a time of day"}


class Unusable(Exception):
    """Why a condition is refused."""


class Node(NamedTuple):
    """One operation of a polars expression. `tree` is its JSON, and `op` is polars' name for it."""

    op: str
    operands: list["Node"]
    tree: Data

    def expression(self, operands: Sequence[pl.Expr] = ()) -> pl.Expr:
        """As it was written, or with other operands."""
        ((kind, body),) = self.tree.items()
        if trees := list(map(_tree_of, operands)):
            slots = {"input": trees} if kind == "Function" else zip(_OPERANDS[kind], trees, strict=True)
            body = body | dict(slots)
        elif kind == "Literal" and isinstance(number := body.get("Dyn", {}).get("Float"), float):
            return pl.lit(number)  # Python reads every digit
        return pl.Expr.deserialize(io.StringIO(json.dumps({kind: body})), format="json")

    def walk(self) -> Iterator["Node"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def conjuncts(self) -> list["Node"]:
        return [part for each in self.operands for part in each.conjuncts()] if self.op == "And" else [self]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node.tree["Column"] for node in self.walk() if node.op == "Column"))


def _tree_of(expression: pl.Expr) -> Data:
    return json.loads(expression.meta.serialize(format="json"))


def _parsed(tree: Data) -> Node:
    """The nodes of an expression's JSON, each of which must work on one row at a time."""
    kind, body = next(iter((tree if isinstance(tree, dict) else {tree: {}}).items()))
    if kind == "Literal" and body.get("Dyn") == {"Float": None}:
        raise Unusable("it has inf or NaN; use is_finite(), or is_null() for NaN, which is missing")
    if kind in ("Column", "Literal"):
        return Node(kind, [], tree)
    if kind == "Alias":
        return _parsed(body[0])
    if kind in _OPERANDS:
        operands = [_parsed(body[key]) for key in _OPERANDS[kind]]
        if any(each.tree.get("Literal", {}).keys() & {"Series", "Range"} for each in operands):
            raise Unusable("it has a series, whose values are matched with no row of a batch")
        return Node(body.get("op", kind), operands, tree)
    if kind != "Function":
        raise Unusable(f"{_OTHER_ROWS}, or may do")
    names = re.findall(r'"(?!Sql"|Binary"|Boolean")([A-Z]\w*)"', json.dumps(body["function"]))
    op = "OffsetBy" if "OffsetBy" in names else _SQL_NAMES.get(names[0], names[0])
    node = Node(op, list(map(_parsed, body["input"])), tree)
    if node.op not in ("IsIn", *_LOGIC) and "Sql" not in body["function"]:  # SQL's operators need no proof
        stand_ins = [pl.col("x") if each.columns else each.expression() for each in node.operands]
        alone = node.expression(stand_ins).meta
        if not alone.is_row_separable() or (node.columns and not alone.is_length_preserving()):
            raise Unusable(_OTHER_ROWS)
    return node


def _from_sql(text: str) -> pl.Expr:
    pieces = _QUOTED.split(text)  # every other one is in quotes

    def unmasked(sql: str) -> str:
        return re.sub(r"\0(\d+)\0", lambda found: pieces[int(found[1])], sql)

    def untyped(found: re.Match[str]) -> str:
        """polars would drop a timestamp's offset, and take the times in a list for dates. Plain text is read later."""
        is_lossy = re.search(r"[(,]\s*\0", found[0]) or re.search(ISO_OFFSET, unmasked(found[0]).rstrip("')"))
        return re.sub(r"(?i)\b(date|timestamp)\s+(?=\0)", "", found[0]) if is_lossy else found[0]

    bare = "".join(f"\0{i}\0" if i % 2 else piece.replace("\0", "#") for i, piece in enumerate(pieces))
    meant = written = _BIT_TEST.sub(lambda found: found[0].replace("&", "\1").replace("|", "\2"), bare)
    for habit, sql in _HABITS.items():
        meant = re.sub(habit, sql, meant)
    if meant != written:
        meant = meant.replace("==", "=").replace("\1", "&").replace("\2", "|")
        raise Unusable(f"in SQL that is: {unmasked(meant)}")
    if found := _FORBIDDEN.search(bare):
        raise Unusable(f"it must be a plain condition on one row, so it cannot have {found[0]!r} there")
    if re.search(r"(?i)\bdate_trunc\s*\(", bare):  # polars parses it only if it knows the column's type
        raise Unusable("date_trunc is not supported; write t::date, extract(month from t) or a range")
    return pl.sql_expr(unmasked(re.sub(r"(?i)\bin\s*\([^()]*\)|\btimestamp\s+\0\d+\0", untyped, bare)))


def parsed(condition: str | pl.Expr) -> Node:
    return _parsed(_tree_of(_from_sql(condition) if isinstance(condition, str) else condition))


def uses_of(column: str, root: Node) -> tuple[set[str], list[str]]:
    """What a condition does with a column, and the text that it compares it with.

    A column is `tested` for null, `filled` where null, `searched` as text, `ordered`, `timed` as a time, or at least
    `valued`. Its times are needed as `instants` if they meet those of another column or zone.
    """
    uses, texts = set[str](), list[str]()
    for node in (node for node in root.walk() if {"Column": column} in (each.tree for each in node.operands)):
        is_compared = node.op in (*_OF_ONE_TYPE, "IsIn", "Minus")
        constants = [value_of(e.expression()) for e in node.operands if is_compared and not e.columns]
        texts += [text for values in constants if values.dtype == pl.String for text in values.drop_nulls()]
        has_offset = any(re.search(ISO_OFFSET, text) for text in texts)
        has_time = any(_family(values.dtype) == _TIME for values in constants)
        cast_to = str(node.tree.get("Cast", {}).get("dtype"))
        found = {
            "tested" if node.op in _NULL_TESTS else "valued": True,
            "filled": node.op in _FILLS,
            "searched": node.op == "StringExpr" or "String" in cast_to,
            "ordered": is_compared and node.op not in (*_EQUALITIES, "IsIn"),
            "timed": node.op in ("TemporalExpr", "OffsetBy") or "Date" in cast_to or has_time,
            "instants": has_offset or any(_zone(v.dtype) for v in constants) or len(node.columns) > 1,
        }
        uses.update(use for use, holds in found.items() if holds)
    return uses, texts


def _family(dtype: pl.DataType) -> str:
    return _NUMBER if dtype.is_numeric() else _FAMILIES.get(dtype.base_type(), str(dtype))


def _zone(dtype: pl.DataType) -> str | None:
    return getattr(dtype, "time_zone", None)


def plain(values: Data, dtype: pl.DataType) -> Data:
    """A series or an expression, with categories as text and decimals as numbers."""
    if isinstance(dtype, pl.Decimal):
        return values.cast(pl.Float64 if dtype.scale else pl.Int128)
    return values.cast(pl.String) if isinstance(dtype, pl.Categorical | pl.Enum) else values


def value_of(constant: pl.Expr) -> pl.Series:
    """Its one value, or those of its list."""
    values = pl.select(constant).to_series()
    values = pl.Series(values[0]) if values.dtype == pl.List else values
    return plain(values, values.dtype)


def _literal(value: pl.Series) -> pl.Expr:
    return pl.lit(value.to_physical()[0]).cast(value.dtype) if value.dtype.is_temporal() else pl.lit(value[0])


def as_times(texts: pl.Series, pattern: str | None) -> pl.Series:
    """Text in a condition is ISO 8601, or else in the time format."""
    times = read_times(texts)
    return read_times(texts, pattern) if pattern and times.count() < texts.count() else times


class Compiler:
    """Builds a condition for columns of given types. The times in `zoneless` had offsets from UTC, but no zone."""

    def __init__(self, schema: pl.Schema, pattern: str | None, zoneless: set[str], is_sql: bool) -> None:
        self._empty, self._pattern, self._zoneless = pl.DataFrame(schema=schema), pattern, zoneless
        self._is_sql = is_sql  # a polars expression rounds, casts and parses as polars does

    def type_of(self, expression: pl.Expr) -> pl.DataType:
        return self._empty.select(expression).dtypes[0]

    def truth(self, expression: pl.Expr) -> pl.Expr:
        if self.type_of(expression) not in (pl.Boolean, pl.Null):
            raise Unusable("it is no condition, or a part of it is none; for 0s and 1s, write x = 1")
        return expression.cast(pl.Boolean) if self.type_of(expression) == pl.Null else expression

    def build(self, node: Node) -> pl.Expr:
        if not node.operands:
            dtype = self.type_of(leaf := node.expression())
            is_decimal = node.op == "Literal" and dtype.is_decimal()
            return _literal(value_of(leaf)) if is_decimal else plain(leaf, dtype)
        operands = list(map(self.build, node.operands))
        try:
            dtype = self.type_of(built := self._applied(node, operands))
        except pl.exceptions.PolarsError:
            # A column of nothing has no type yet, and suits any use.
            if not (nothings := [operand for operand in operands if self.type_of(operand) == pl.Null]):
                raise
            return nothings[0]
        return built.fill_nan(None) if dtype.is_float() and node.columns else plain(built, dtype)

    def _applied(self, node: Node, operands: list[pl.Expr]) -> pl.Expr:
        op, types = node.op, list(map(self.type_of, operands))
        families = set(map(_family, types))
        self._refuse_slips(node, types)
        if op == "IsIn" and not (node.operands[1].columns and types[1].is_nested()):
            nulls_equal = "'nulls_equal': True" in str(node.tree["Function"]["function"])
            return self._is_in(operands[0], operands[1], nulls_equal)
        if op in ("And", "Or") and all(dtype.is_integer() for dtype in types):  # on bits
            operands = [operand.cast(pl.Int128) for operand in operands]
        elif op in _LOGIC:
            operands = list(map(self.truth, operands))
        elif op in _OF_ONE_TYPE or (op == "Minus" and _TIME in families and _LENGTH not in families):
            operands = self._ranked(node, self._aligned(operands))
        elif op == "Ternary":
            operands = [self.truth(operands[0]), *self._aligned(operands[1:])]
        elif op in _MAY_OVERFLOW and all(dtype.is_integer() or dtype == pl.Boolean for dtype in types):
            operands = [operand.cast(pl.Int128) for operand in operands]
        elif op in ("Plus", "Minus", "OffsetBy") and types[0] == pl.Date:
            operands[0] = operands[0].cast(pl.Datetime)  # a date would drop the hours that are added to it
        elif op == "Round" and self._is_sql:
            decimals = node.tree["Function"]["function"]["Sql"][op]["decimals"]
            return operands[0].round(decimals, "half_away_from_zero")
        elif op == "Cast":
            operands = [self._before_cast(operands[0], self.type_of(node.expression(operands)))]
        return _FUNCTIONS[op](*operands) if op in _FUNCTIONS else node.expression(operands)

    def _before_cast(self, value: pl.Expr, to: pl.DataType) -> pl.Expr:
        """In SQL a cast rounds, and keeps a time on its own clock. polars would truncate, and go by UTC."""
        if (dtype := self.type_of(value)).is_float():
            value = value.fill_nan(None)
            if self._is_sql and isinstance(to, pl.Decimal):
                return value.round(to.scale, "half_away_from_zero")
            return value.round(0, "half_to_even") if self._is_sql and to.is_integer() else value
        loses_zone = self._is_sql and _zone(dtype) and _family(to) == _TIME and not _zone(to)
        return value.dt.replace_time_zone(None) if loses_zone else value

    def _refuse_slips(self, node: Node, types: list[pl.DataType]) -> None:
        """What polars would answer, though its author must have meant something else."""
        families, inner = set(map(_family, types)), {each.op for each in node.operands}
        if node.op in _COMPARISONS and inner & _COMPARISONS.keys() and set(types) - {pl.Boolean, pl.Null}:
            raise Unusable("one comparison follows another; join them with `and`, as in 0 < x and x < 3")
        if node.op in ("Plus", "Minus") and _NUMBER in families and families & {_TIME, _LENGTH}:
            raise Unusable("it adds a time and a number; write a length of time as interval '2 days'")
        if (
            node.op == "StringExpr"
            and self._is_sql
            and "Strptime" in node.tree["Function"]["function"][node.op]
        ):
            raise Unusable(
                "strptime() and date() would guess at times; write t::date, and give `time_format`"
            )
        joined = (each.operands[0] for each in node.operands if each.op == "Cast" and TEXT in families)
        if node.op == "Plus" and any(self.type_of(self.build(each)) == pl.Boolean for each in joined):
            raise Unusable("it joins a condition to text")

    def _orders_in(self, node: Node) -> set[tuple[str, ...]]:
        """The levels, in order, of each ordered category whose values a node passes on."""
        if node.op == "Column":
            return {tuple(ordered_levels(self._empty[node.columns[0]]))} - {()}
        passed = node.operands[node.op == "Ternary" :] if node.op in (*_FILLS, *_EXTREMES, "Ternary") else []
        return set().union(*map(self._orders_in, passed))

    def _ranked(self, node: Node, operands: list[pl.Expr]) -> list[pl.Expr]:
        """Operands that are to be put in order, as levels if one of them is an ordered category."""
        orders = set().union(*map(self._orders_in, node.operands)) if node.op in _ORDERINGS else set()
        if len(orders) > 1:
            raise Unusable("it compares categories that have different orders")
        for levels in orders:
            constants = (value_of(each)[0] for each in operands if not each.meta.root_names())
            for stranger in set(constants) - {*levels, None}:
                raise Unusable(f"{stranger!r} has no place in the order of the levels {list(levels)!s:.80}")
            operands = [operand.cast(pl.Enum(levels)) for operand in operands]
        return operands

    def _is_in(self, tested: pl.Expr, listed: pl.Expr, nulls_equal: bool) -> pl.Expr:
        if listed.meta.root_names():
            raise Unusable(_OTHER_ROWS)
        if (dtype := self.type_of(tested)) == pl.Null:
            return pl.lit(value_of(listed).has_nulls() if nulls_equal else None)
        values = self._like(value_of(listed), tested)
        self._check_comparable([tested, pl.lit(None, values.dtype)])
        held = values.cast(dtype, strict=False)  # a value that the column cannot hold matches no row
        held = held.filter(held.cast(values.dtype, strict=False).eq_missing(values))
        return tested.is_in(held.implode(), nulls_equal=nulls_equal)

    def _aligned(self, operands: list[pl.Expr]) -> list[pl.Expr]:
        """Operands that are to be compared, in one type. That of the columns prevails over that of the constants."""
        typed = [operand for operand in operands if self.type_of(operand) != pl.Null]
        if len(typed) < 2:
            return operands
        leader = max(typed, key=self._precedence)
        operands = [e if e.meta.root_names() else _literal(self._like(value_of(e), leader)) for e in operands]
        family, types = self._check_comparable(operands), set(map(self.type_of, operands)) - {pl.Null}
        if len(types) > 1 and family == _TIME:
            return [self._in_zone(operand, self.type_of(operand), leader) for operand in operands]
        is_mixed = len(types) > 1 and pl.Boolean in types
        return [e.cast(pl.Int8) if is_mixed and self.type_of(e) == pl.Boolean else e for e in operands]

    def _precedence(self, operand: pl.Expr) -> tuple[bool, ...]:
        dtype = self.type_of(operand)
        return bool(operand.meta.root_names()), bool(_zone(dtype)), dtype != pl.String

    def _like(self, values: pl.Series, leader: pl.Expr) -> pl.Series:
        """Constants, as near as they can be to the type of what they are compared with."""
        dtype = self.type_of(leader)
        if dtype == pl.Float32 and values.dtype.is_numeric():
            return values.cast(dtype)
        if dtype == pl.Time and values.dtype == pl.String:
            return values.str.to_time()
        if _family(dtype) != _TIME or _family(values.dtype) not in (TEXT, _TIME):
            return values
        times = as_times(values, self._pattern) if values.dtype == pl.String else values
        if (times := self._in_zone(times, times.dtype, leader)).count() < values.count():
            unread = values.filter(times.is_null() & values.is_not_null())[0]
            raise Unusable(f"'{unread}' is no time there; write times as '2025-01-31' or '2025-01-31 09:30'")
        held = times.cast(dtype, strict=False)
        return held if held.cast(times.dtype).equals(times) else times

    def _in_zone(self, times: Data, dtype: pl.DataType, leader: pl.Expr) -> Data:
        """A series or an expression of times, in the leader's zone. A time with no zone is on the leader's clock."""
        zone, names = _zone(self.type_of(leader)), leader.meta.root_names()
        if _zone(dtype) and zone:
            return times.dt.cast_time_unit("us").dt.convert_time_zone(zone)
        if _zone(dtype) or (zone and self._zoneless.intersection(names)):
            raise Unusable("it compares times that have a zone or a UTC offset with times that have none")
        times = times.cast(pl.Datetime("us"))
        return times.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null") if zone else times

    def _check_comparable(self, operands: list[pl.Expr]) -> str | None:
        """The one family of the operands' types."""
        found = {_family(dtype): e for e in operands[::-1] if (dtype := self.type_of(e)) != pl.Null}
        if len(found) < 2:
            return next(iter(found), None)
        names = {family: e.meta.root_names() for family, e in reversed(found.items())}
        named = " and ".join(f"{kind} ({roots[0]!r})" if roots else kind for kind, roots in names.items())
        raise Unusable(
            f"it compares values of different types, {named}; write 7, 'text', '2025-01-31' or "
            "interval '2 days', as the column has. `text=` reads a file's column as text"
        )
