"""Linear restrictions as users write them: equations, dicts of weights, or a matrix."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from ..errors import StreamolsError
from ..inputs.values import Name
from .regression import unknown_name

Restriction = str | Mapping[Name, float]
Restrictions = Restriction | Sequence[Restriction] | ArrayLike
Terms = Mapping[Name, Sequence[Name]]  # the estimated coefficients of each


def _linear_form(node: ast.expr, names: Sequence[Name]) -> np.ndarray:
    """An expression's weight on each coefficient, then its constant. Nothing is executed."""
    form = np.zeros(len(names) + 1)
    match node:
        case ast.Constant(value=int() | float() as value):
            form[-1] = value
            return form
        case ast.Set(elts=[ast.Constant(value=int() as place)]):
            form[place] = 1.0
            return form
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _linear_form(operand, names) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=operator, right=right):
            a, b = _linear_form(left, names), _linear_form(right, names)
            match operator, a[:-1].any(), b[:-1].any():
                case ast.Add(), _, _:
                    return a + b
                case ast.Sub(), _, _:
                    return a - b
                case ast.Mult(), np.False_, _:
                    return a[-1] * b
                case ast.Mult(), _, np.False_:
                    return a * b[-1]
                case ast.Div(), _, np.False_ if b[-1]:
                    return a / b[-1]
        case ast.Name() | ast.Call() | ast.Subscript():
            written = re.sub(r"\{(\d+)\}", lambda place: str(names[int(place[1])]), ast.unparse(node))
            raise unknown_name(written, names)
    raise SyntaxError


def _pattern(name: str) -> str:
    """A name as it may be typed: in backticks, or with any spacing around the symbols of a call, as in I(x**2)."""
    pieces = re.findall(r"[\w.]+(?: +[\w.]+)*|\S", name)
    loose = r"\s*".join(map(re.escape, pieces)) if "(" in name else "(?!)"
    return f"`{re.escape(name)}`|{re.escape(name)}|{loose}"


def _equations(text: str, names: Sequence[Name], terms: Terms) -> list[np.ndarray]:
    """Forms that are 0 if the equations hold. Names may hold any character, so each becomes {its place}."""
    places = {name: place for place, name in enumerate(names)}
    meanings = {**terms, **{name: [name] for name in names}}
    squeezed = "".join(text.split())
    words = [
        word
        for word in meanings
        if isinstance(word, str) and word.strip() and "".join(word.split()) in squeezed
    ]
    # The longest name goes first, and of two that differ only in their spaces the one that the text has exactly.
    words.sort(key=lambda word: (len("".join(word.split())), word in text), reverse=True)
    choices = "|".join(f"({_pattern(word)})" for word in words) or "(?!)"

    def mark(found: re.Match[str]) -> str:
        if not found.lastindex:
            return "?"
        word = words[found.lastindex - 1]
        if re.fullmatch(r"-?[\d.]+", word):
            raise StreamolsError(f"{word} may be a number or a name; pass {{name: weight}} instead")
        marks = [f"{{{places[name]}}}" for name in meanings[word]]
        if not marks:
            raise StreamolsError(f"{word} has no estimated coefficient to test")
        before, after = text[: found.start()].rstrip()[-1:], text[found.end() :].lstrip()[:1]
        if len(marks) > 1 and not (before in ",=" and after in ",="):
            raise StreamolsError(
                f"{word} has {len(marks)} coefficients, so it must stand alone, as in '{word} = 0'"
            )
        return "=".join(marks + ["0"] * (len(marks) > 1 and "=" not in before + after))

    marked = re.sub(rf"(?<![\w.])(?:{choices})(?![\w.\[])|[{{}}]", mark, text)
    forms: list[np.ndarray] = []
    try:
        for equation in marked.split(","):
            sides = re.split("==?", equation)
            parsed = [_linear_form(ast.parse(side.strip(), mode="eval").body, names) for side in sides]
            # In a chain such as a = b = 0, each side equals the next.
            forms += [left - right for left, right in pairwise(parsed)] or parsed
    except (SyntaxError, RecursionError, OverflowError) as error:
        example = "such as 'a = 0, b = 2 * c', in the names of result.params"
        raise StreamolsError(f"{text!r} is not a list of linear equations {example}") from error
    return forms


def _forms(given: Restrictions, names: Sequence[Name], terms: Terms) -> list[np.ndarray]:
    """Each restriction as its weight on every coefficient and then a constant, which add up to 0 if it holds."""
    if isinstance(given, str):
        return _equations(given, names, terms)
    if isinstance(given, Mapping):
        weights = dict.fromkeys(names, 0.0)
        for name, weight in given.items():
            if name not in weights and len(terms.get(name, ())) != 1:
                raise unknown_name(name, names)
            weights[name if name in weights else terms[name][0]] = weight
        given = list(weights.values())
    elif isinstance(given, list | tuple) and any(isinstance(item, str | Mapping) for item in given):
        return [form for item in given for form in _forms(item, names, terms)]
    try:
        rows = np.atleast_2d(np.asarray(given, float))
    except (TypeError, ValueError) as error:
        raise StreamolsError(f"a restriction's weights must be numbers ({error})") from error
    if rows.ndim != 2 or rows.shape[1] != len(names) or not len(rows):
        raise StreamolsError(f"a restriction needs {len(names)} weights, but the shape is {rows.shape}")
    return [np.append(row, 0.0) for row in rows]


def read_restrictions(
    given: Restrictions, values: ArrayLike, names: Sequence[Name], terms: Terms
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix A and the vector q of Aβ = q."""
    forms = np.array(_forms(given, names, terms))
    if np.shape(values) not in ((), (len(forms),)):
        raise StreamolsError(f"there are {len(forms)} restrictions, but {np.size(values)} values")
    weights, values = forms[:, :-1], np.asarray(values, float) - forms[:, -1]
    if not (np.isfinite(weights).all() and np.isfinite(values).all()):
        raise StreamolsError("a restriction's weights and value must be finite")
    if not weights.any(axis=1).all():
        raise StreamolsError(
            "a restriction names no coefficient; for numbered columns, pass {column: weight}"
        )
    return weights, values
