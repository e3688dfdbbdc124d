"""Panels, and their fits on dummies in rational arithmetic."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd
from reference import digits, exact_inverse

from streamols import OLS


def levels_of(rows, effect):
    return list(zip(*(rows[name] for name in effect.split("^")), strict=True))


def without_singletons(rows, effects):
    while True:
        alone = np.zeros(len(rows), bool)
        for effect in effects:
            counts = Counter(levels := levels_of(rows, effect))
            alone |= np.array([counts[level] == 1 for level in levels], bool)
        if not alone.any():
            return rows
        rows = rows[~alone]


@dataclass
class Exact:
    nobs: int
    absorbed: int
    figures: list  # the slopes, their errors, sigma2, and R² within and overall


def exact_fit(rows, features, effects, weights=None):
    """Gaussian elimination of the dummies from the sparse Gram matrix. A pivot of 0 is a redundant level."""
    rows, gram = without_singletons(rows, effects), defaultdict(lambda: defaultdict(Fraction))
    dummies = zip(
        *([(effect, level) for level in levels_of(rows, effect)] for effect in effects), strict=True
    )
    columns, w = [*features, "y"], rows[weights] if weights else [1] * len(rows)
    for own, numbers, weight in zip(dummies, rows[columns].to_numpy(float).tolist(), w, strict=True):
        row = [*((dummy, 1) for dummy in own), *zip(columns, map(Fraction, numbers), strict=True)]
        for a, first in row:
            for b, second in row:
                gram[a][b] += Fraction(weight) * first * second
    ones = [name for name in gram if name not in columns and name[0] == effects[0]]
    total = gram["y"]["y"] - sum(gram[one]["y"] for one in ones) ** 2 / sum(gram[one][one] for one in ones)
    absorbed = 0
    while dummies := [name for name in gram if name not in columns]:
        line = gram.pop(dummy := min(dummies, key=lambda name: len(gram[name])))
        absorbed += bool(pivot := line.pop(dummy))
        for a, first in line.items():
            del gram[a][dummy]
            for b, second in line.items() if pivot else ():
                gram[a][b] -= first * second / pivot
    within = np.array([[gram[a][b] for b in columns] for a in columns])
    inverse = exact_inverse(within[:-1, :-1])
    slopes = inverse @ within[:-1, -1]
    rss = within[-1, -1] - slopes @ within[:-1, -1]
    sigma2 = rss / (len(rows) - absorbed - len(features))
    errors = [math.sqrt(sigma2 * v) for v in inverse.diagonal()]
    figures = [*slopes, *errors, sigma2, 1 - rss / within[-1, -1], 1 - rss / total]
    return Exact(len(rows), absorbed, list(map(float, figures)))


def assert_exact(result, truth):
    assert (result.nobs, result.absorbed) == (truth.nobs, truth.absorbed)
    ours = [
        *result.params.values(),
        *result.bse.values(),
        result.sigma2,
        result.rsquared,
        result.rsquared_overall,
    ]
    assert digits(ours, truth.figures) >= 13


def with_numbers(keys, seed=0):
    """A timestamp, a feature and a target that follow the keys; and weights."""
    rows, rng = pd.DataFrame(keys), np.random.default_rng(seed)
    pull, noise = sum(np.sin(rows[name] * 0.7) * 3 for name in rows), rng.normal(size=(3, len(rows)))
    rows["stamp"], rows["x"] = 1.7e9 + 1000 * pull + 50 * noise[0], pull + noise[1]
    rows["y"] = 0.01 * (rows.stamp - 1.7e9) - rows.x + 5 * pull + noise[2]
    rows["w"] = rng.integers(1, 64, len(rows)) / 16
    return rows.iloc[rng.permutation(len(rows))].reset_index(drop=True)


def panel(n=400, units=60, firms=12, years=5, seed=0):
    rng = np.random.default_rng(seed)
    keys = {
        name: rng.integers(count, size=n)
        for name, count in (("unit", units), ("firm", firms), ("year", years))
    }
    return with_numbers(keys, seed)


def chain(firms=150, years=4):
    """Each unit moves once, to the next firm: the worst connected panel that there is."""
    unit, year = np.divmod(np.arange(firms * 2 * years), years)
    return with_numbers({"unit": unit, "firm": unit // 2 + (year > unit % (years - 1)), "year": year})


def model_of(rows, terms, weights=None, **settings):
    model = OLS(terms=terms, **settings)
    model.learn_many(rows, rows["y"], weights and rows[weights])
    return model
