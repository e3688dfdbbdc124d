"""The exact fit in scikit-learn's interface. It needs the `sklearn` extra."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .errors import required

required("sklearn", "sklearn")

from scipy.sparse import issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .errors import StreamolsError
from .models.ols import OLS
from .models.targets import BLOCK_TARGETS, can_share, share_out
from .store.spec import DEFAULT_MAX_FEATURES

_INPUTS = {"accept_sparse": "csr", "y_numeric": True, "multi_output": True}


class OLSRegressor(RegressorMixin, BaseEstimator):
    """Exact least squares or ridge regression, which `partial_fit` learns as exactly as `fit`.

    The parameters are those of `streamols.OLS`; `l2` is the `alpha` of scikit-learn's `Ridge`. A sparse X, as from
    `OneHotEncoder`, costs only its entries.

    Attributes
    ----------
    coef_, intercept_
        The slopes, with 0 for an aliased feature, and the constant. If y has two dimensions, a row for each target.
    model_
        The `streamols.OLS` that has learned the rows, or a list with one for each target. It can be saved and merged.

    Examples
    --------
    >>> regressor = OLSRegressor().fit([[0], [1], [2]], [1, 3, 2]).partial_fit([[3], [4]], [5, 4])
    >>> regressor.intercept_, regressor.coef_, regressor.result().sigma2
    (1.4, array([0.8]), 1.2)
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        l2: float = 0.0,
        weighting: str = "precision",
        max_features: int = DEFAULT_MAX_FEATURES,
        fourth_moments: bool = False,
    ) -> None:
        self.fit_intercept, self.l2, self.weighting = fit_intercept, l2, weighting
        self.max_features, self.fourth_moments = max_features, fourth_moments

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn these rows, and forget any others. y has one target, or a column for each of several."""
        self.__dict__.pop("model_", None)
        rows, y = validate_data(self, X, y, **_INPUTS)
        names = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        models = [OLS(names, **self.get_params()) for _ in range(y.shape[1] if y.ndim > 1 else 1)]
        _learn(models, rows, y, sample_weight)
        if not models[0].nobs:
            raise StreamolsError("every sample weight is zero, so there is nothing to fit")
        self.model_ = models if y.ndim > 1 else models[0]
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn these rows as well as the earlier ones."""
        if not hasattr(self, "model_"):
            return self.fit(X, y, sample_weight)
        models = self.model_ if isinstance(self.model_, list) else [self.model_]
        for name, value in self.get_params().items():
            if value != getattr(models[0], name):
                raise StreamolsError(f"{name} has changed since the first rows; call fit to start again")
        rows, y = validate_data(self, X, y, reset=False, **_INPUTS)
        if (count := y.shape[1] if y.ndim > 1 else 1) != len(models):
            raise StreamolsError(f"y has {count} targets, but the first rows had {len(models)}")
        _learn(models, rows, y, sample_weight)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _each(self, read: Callable[[OLS], Any], gather: Callable[[list[Any]], Any] = np.array) -> Any:
        """What `read` gives for the one target, or gathered for several."""
        check_is_fitted(self)
        return gather(list(map(read, self.model_))) if isinstance(self.model_, list) else read(self.model_)

    @property
    def coef_(self) -> Any:
        return self._each(lambda model: np.array(list(model.weights.values())))

    @property
    def intercept_(self) -> Any:
        return self._each(lambda model: model.intercept)

    def predict(self, X: Any) -> Any:
        check_is_fitted(self)
        rows = validate_data(self, X, accept_sparse="csr", reset=False)
        return self._each(lambda model: model.predict_many(rows), np.column_stack)

    def result(self, cov_type: str = "nonrobust") -> Any:
        """The `Result`, with standard errors, tests and a summary; for several targets, a list of them."""
        return self._each(lambda model: model.result(cov_type), list)


def _learn(models: list[OLS], X: Any, y: Any, sample_weight: Any) -> None:
    """Teach each model its column of y. Blocks of them share the sums of a dense X. After an error none has learned."""
    w, first = None if sample_weight is None else np.asarray(sample_weight), models[0]
    if len(models) == 1:
        return first.learn_many(X, y, w)
    y, features = y.toarray() if issparse(y) else y, list(first.features or ())
    size = max(BLOCK_TARGETS, len(features)) if can_share(first.spec) and not issparse(X) else 1
    blocks = []
    for start in range(0, len(models), size):
        others = y[:, start + 1 : start + size]
        # A name that no feature can have, since those are text or their positions.
        carried = [-1 - place for place in range(others.shape[1])]
        block = first.clone({"features": features + carried, "max_features": len(features) + size})
        block.learn_many(np.hstack([X, others]) if carried else X, y[:, start], w)
        blocks.append((block, carried, models[start : start + size]))
    for block, carried, learners in blocks:
        share_out(block, carried, learners)
    return None
