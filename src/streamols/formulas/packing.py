"""The quick way to pack an ordinary row under a formula."""

from array import array
from collections.abc import Callable, Mapping
from math import hypot
from operator import itemgetter, mul
from typing import Any

import numpy as np

from ..inputs.rows import TARGET, WEIGHT, Layout, Packer, sparse_of_places
from ..inputs.values import Name
from ..kernels.screening import LIMIT
from .coding import Block, Coding
from .factors import Evaluate, applied
from .stretch import Product

_NUMBERS = {float, int, np.float64, np.float32, np.int64, np.int32}


def _product(product: Product) -> Evaluate:
    total, *others = (factor.parts[label] for factor, label in product)
    for other in others:
        total = applied(mul, total, other)
    return total


def _cell(block: Block) -> Callable[[Mapping[Name, Any]], Any]:
    """A function from a row to its level, or to the tuple of them if the block has several categories."""
    if all(factor.direct for factor in block.categories):
        return itemgetter(*(factor.columns[0] for factor in block.categories))
    # A computed level equals the one that the full check made: True is 1.0.
    levels = [factor.parts[factor.label] for factor in block.categories]
    if len(levels) == 1:
        return lambda x: float(levels[0](x))
    direct = [factor.direct for factor in block.categories]
    return lambda x: tuple(f(x) if d else float(f(x)) for f, d in zip(levels, direct, strict=True))


def terms_packer(coding: Coding, layout: Layout, sparse: bool) -> Packer:
    """A function that packs a row of plain numbers and known levels, and returns None for any other."""
    factors = dict.fromkeys(factor for block in coding.blocks for factor in block.factors)
    keys = [factor for factor in coding.coded if factor.direct]
    truths = [factor.columns[0] for factor in keys if not factor.category]
    inputs = tuple(dict.fromkeys(name for factor in factors if factor not in keys for name in factor.numbers))
    places: dict[Any, dict[Any, int]] = {}
    for name, place in layout.places.items():
        if type(name) is tuple:
            places.setdefault(name[:2], {})[name[2][0] if len(name[2]) == 1 else name[2]] = place
    plain, coded = [], []
    for block in coding.blocks:
        for numbers, product in block.products.items():
            if block.labels:
                cells = places.get((numbers, block.labels), {})
                coded.append((cells, _cell(block), _product(product) if product else None))
            else:
                plain.append((numbers, _product(product)))
    place_of, zeros = layout.places, array("d", bytes(layout.row_bytes))
    finish: Callable[[Any], bytes] = sparse_of_places if sparse else array.tobytes

    def packer(x: Any, y: Any, w: Any) -> bytes | None:
        try:
            if type(x) is not dict or type(y) not in _NUMBERS or not w > 0.0:
                return None
            size = hypot(w, y)
            for name in inputs:
                if type(value := x[name]) is not float:
                    if type(value) not in _NUMBERS or name in key_columns:
                        return None
                    x = {**x, name: float(value)}
                size += abs(x[name])
            for name in truths:
                if type(x[name]) is not bool:
                    return None
            row: Any = {} if sparse else zeros[:]
            row[WEIGHT], row[TARGET] = w, y
            for name, evaluate in plain:
                row[place_of[name]] = value = evaluate(x)
                size += abs(value)
            for cells, cell, factor in coded:
                if factor is None:
                    row[cells[cell(x)]] = 1.0
                else:
                    row[cells[cell(x)]] = value = factor(x)
                    size += abs(value)
            return finish(row) if size <= LIMIT else None
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return None

    key_columns = {factor.columns[0] for factor in keys}
    return packer if all(factor.direct for factor in factors) else np.errstate(all="ignore")(packer)
