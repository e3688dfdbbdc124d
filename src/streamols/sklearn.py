"""The exact fit in scikit-learn's interface. It needs the `sklearn` extra."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from .errors import required

required("sklearn", "sklearn")

from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .errors import StreamolsError
from .inference.result import Result
from .models.ols import OLS
from .store.spec import DEFAULT_MAX_FEATURES


class OLSRegressor(RegressorMixin, BaseEstimator):
    """Exact least squares or ridge regression, which `partial_fit` learns as exactly as `fit`.

    The parameters are those of `streamols.OLS`; `l2` is the `alpha` of scikit-learn's `Ridge`. A sparse X, as from
    `OneHotEncoder`, costs only its entries.

    Attributes
    ----------
    coef_, intercept_
        The slopes, with 0 for an aliased feature, and the constant.
    model_
        The `streamols.OLS` that has learned the rows. It can be saved and merged.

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
        """Learn these rows, and forget any others."""
        self.__dict__.pop("model_", None)
        rows, y = validate_data(self, X, y, accept_sparse="csr", y_numeric=True)
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        model = OLS(list(names), **self.get_params())
        model.learn_many(rows, y, _as_weights(sample_weight))
        if not model.nobs:
            raise StreamolsError("every sample weight is zero, so there is nothing to fit")
        self.model_ = model
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn these rows as well as the earlier ones."""
        if not hasattr(self, "model_"):
            return self.fit(X, y, sample_weight)
        for name, value in self.get_params().items():
            if value != getattr(self.model_, name):
                raise StreamolsError(f"{name} has changed since the first rows; call fit to start again")
        rows, y = validate_data(self, X, y, accept_sparse="csr", y_numeric=True, reset=False)
        self.model_.learn_many(rows, y, _as_weights(sample_weight))
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @property
    def _fitted(self) -> OLS:
        check_is_fitted(self)
        return self.model_

    @property
    def coef_(self) -> np.ndarray:
        return np.array(list(self._fitted.weights.values()))

    @property
    def intercept_(self) -> float:
        return self._fitted.intercept

    def predict(self, X: Any) -> np.ndarray:
        return self._fitted.predict_many(validate_data(self, X, accept_sparse="csr", reset=False))

    def result(self, cov_type: str = "nonrobust") -> Result:
        """The standard errors, tests and summary of the fit."""
        return self._fitted.result(cov_type)


def _as_weights(sample_weight: Any) -> np.ndarray | None:
    return None if sample_weight is None else np.asarray(sample_weight)
