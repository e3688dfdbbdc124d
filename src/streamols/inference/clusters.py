"""Cluster-robust covariances, from each group's score X'We. The formulas are in docs/groups.md."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .uncertainty import Uncertainty


def clustered(
    plain: Uncertainty, scores: np.ndarray, clusterings: Sequence[np.ndarray], parameters: int
) -> Uncertainty:
    """`scores` are whitened, a row for each group; each of one or two clusterings gives every group's cluster.

    `parameters` is the K of the small-sample correction G/(G − 1) · (n − 1)/(n − K).
    """
    signed = [(1, clusters) for clusters in clusterings]
    if len(clusterings) == 2:  # the pairs that share both clusters have been counted twice
        signed.append((-1, np.unique(np.column_stack(clusterings), axis=0, return_inverse=True)[1].ravel()))
    counts = [len(np.unique(clusters)) for _, clusters in signed]
    middle = np.zeros((scores.shape[1],) * 2)
    if min(counts) < 2 or not plain.df_resid > 0:
        middle[:] = math.nan
    else:
        for (sign, clusters), count in zip(signed, counts, strict=True):
            totals = np.array([np.bincount(clusters, column) for column in scores.T])
            middle += (
                sign * count / (count - 1) * (plain.nobs - 1) / (plain.nobs - parameters) * totals @ totals.T
            )
    note = f"Standard errors allow for {' and '.join(f'{count:,}' for count in counts[: len(clusterings)])} clusters."
    return replace(
        plain,
        middle=middle,
        cov_type="cluster",
        df_inference=max(min(counts) - 1, 0),
        notes=(*plain.notes, note),
    )
