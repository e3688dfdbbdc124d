"""A clone with other settings keeps the rows only where they serve those settings."""

import pytest
from reference import B_X, B_Y, learned

from streamols import OLS, DataError, DecayingOLS, Grouped, RollingOLS, StreamolsError


@pytest.mark.parametrize("kind", [OLS, RollingOLS, DecayingOLS])
@pytest.mark.parametrize("features", [None, ["x", "z"]])
def test_a_new_feature_is_missing_from_the_old_rows(kind, features):
    model = learned(kind(features=features), {"x": B_X, "z": B_X**2}, B_Y)
    with pytest.raises(DataError, match=r"'h'.*missing"):
        model.clone({"features": ["x", "h"]}, include_attributes=True)
    fewer = model.clone({"features": ["x"]}, include_attributes=True)
    assert fewer.weights == pytest.approx(learned(kind(), {"x": B_X}, B_Y).weights, rel=1e-14)
    assert kind().clone({"features": ["x", "h"]}, include_attributes=True).features == ["x", "h"]


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (OLS(terms="x"), {"terms": "x + C(g)"}),
        (OLS(["x"]), {"fourth_moments": True}),
        (DecayingOLS(5, ["x"]), {"half_life": "1h"}),
        (Grouped(OLS(["x"]), "g"), {"by": "h"}),
        (Grouped(OLS(["x"]), "g"), {"model": RollingOLS(3, ["x"])}),
    ],
)
def test_settings_that_need_other_sums_are_refused(model, change):
    taught = learned(model.clone(), {"x": B_X, "g": [1] * 5}, B_Y)
    with pytest.raises(StreamolsError, match="do not carry over"):
        taught.clone(change, include_attributes=True)
    assert repr(model.clone(change, include_attributes=True)) == repr(taught.clone(change))


def test_the_settings_of_a_groups_model_change_by_a_dict():
    groups = learned(Grouped(OLS(["x"]), "g"), {"x": B_X, "g": [1] * 5}, B_Y)
    assert repr(groups.clone({"model": {"l2": 2.0}})) == repr(Grouped(OLS(["x"], l2=2.0), "g"))
    assert groups.clone({"model": {"l2": 2.0}}, include_attributes=True)[1].weights == {"x": 8 / 12}


def test_a_subclass_keeps_its_own_arguments():
    class Ridge(OLS):
        def __init__(self, strength=1.0):
            super().__init__(l2=strength)
            self.strength = strength

    assert Ridge(2.0).clone({"strength": 3.0}).l2 == 3.0


def test_new_models_with_one_formula_do_not_share_levels_that_are_merely_equal():
    fits = [learned(OLS(terms="C(g)"), {"g": levels}, [1.0, 3.0]) for levels in ([0, 1], [False, True])]
    assert [fit.feature_names for fit in fits] == [["C(g)[T.1]"], ["C(g)[T.True]"]]
