"""A sensor's stream with each kind of dirt and of real change, and the truth. The noise has a variance of 1."""

from typing import NamedTuple

import numpy as np

FILL = 3.4e38  # the largest float32


class Dirty(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    mean: np.ndarray
    is_dirty: np.ndarray

    def rows_off(self, prediction):
        """How many clean rows, after the first 100, were predicted with an error of more than the noise."""
        return int((~(abs(prediction - self.mean) <= 1) & ~self.is_dirty)[100:].sum())


def dirty(kind, seed=0, length=3000, at=1500):
    rng, row = np.random.default_rng(seed), np.arange(length)
    X = np.column_stack([15 + 5 * np.cos(row / 30) + rng.normal(0, 0.4, length), rng.normal(size=length)])
    noise, later = rng.normal(size=length), row >= at
    if kind == "stuck":
        X[at // 4 : at, 0] = 15.0
    mean = (
        X @ [1.5, -2.5]
        - 4
        + later * {"small shift": 10, "large shift": 1000, "flip": 5 * X[:, 1]}.get(kind, 0)
    )
    y = mean + noise * (np.where(later, 20, 1) if kind == "louder" else 1)
    is_dirty = {
        "spike": row == at,
        "first row": row == 0,
        "first six": row < 6,
        "spikes": rng.random(length) < 0.05,
        "burst": later & (row < at + 50),
        "fill in x": row == at,
        "fill in all": row == at,
        "glitches in x": rng.random(length) < 0.02,
    }.get(kind, row < 0)
    if kind == "spikes":
        y[is_dirty] += 10 ** rng.uniform(2, 4, is_dirty.sum())
    elif "x" in kind:
        X[is_dirty, 0] = FILL if "fill" in kind else -999
    elif kind == "fill in all":
        X[is_dirty] = y[is_dirty] = FILL
    else:
        y[is_dirty] = 65535
    return Dirty(X, y, mean, is_dirty)
