import numpy as np
import pytest
from inference_data import close, sample
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from streamols import OLS, StreamolsError
from streamols.sklearn import OLSRegressor


@parametrize_with_checks([OLSRegressor(), OLSRegressor(l2=0.5, fit_intercept=False, fourth_moments=True)])
def test_passes_scikit_learns_checks(estimator, check):
    check(estimator)


def test_checks_the_names_of_columns():
    check_dataframe_column_names_consistency("OLSRegressor", OLSRegressor())


@pytest.mark.parametrize("l2", [0.0, 7.0])
def test_partial_fits_agree_with_ridge(l2):
    X, y, w = sample()
    X = X[list("cab")]
    ours, theirs = OLSRegressor(l2=l2), Ridge(alpha=l2).fit(X, y, w)
    for rows in np.array_split(X.index, 30):
        ours.partial_fit(X.loc[rows], y[rows], w[rows])
    assert [ours.intercept_, *ours.coef_] == close([theirs.intercept_, *theirs.coef_])
    assert ours.predict(X) == close(theirs.predict(X))
    assert ours.result().names == ["Intercept", "c", "a", "b"]
    assert ours.fit(X[:9], y[:9]).result().nobs == 9


def test_a_changed_setting_is_not_ignored():
    X, y, _ = sample()
    with pytest.raises(StreamolsError, match="l2 has changed"):
        OLSRegressor().fit(X, y).set_params(l2=1.0).partial_fit(X, y)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_several_targets_agree_with_ridge(form, monkeypatch):
    rng, learned, learn = np.random.default_rng(0), [], OLS.learn_many
    monkeypatch.setattr(OLS, "learn_many", lambda *arguments: learned.append(1) or learn(*arguments))
    X, Y, w = rng.normal(size=(400, 3)), rng.normal(size=(400, 33)), rng.uniform(1, 2, 400)
    ours = OLSRegressor(l2=2.0).fit(form(X[:90]), Y[:90], w[:90]).partial_fit(form(X[90:]), Y[90:], w[90:])
    assert len(learned) == (4 if form is np.asarray else 66)  # a dense X is summed once for a block
    theirs = Ridge(alpha=2.0).fit(X, Y, w)
    for name in "coef_", "intercept_":
        assert getattr(ours, name) == close(getattr(theirs, name))
    assert ours.predict(X) == close(theirs.predict(X))
    assert ours.result()[5].bse == pytest.approx(OLSRegressor(l2=2.0).fit(X, Y[:, 5], w).result().bse)
    with pytest.raises(StreamolsError, match="2 targets, but the first rows had 33"):
        ours.partial_fit(X, Y[:, :2])
