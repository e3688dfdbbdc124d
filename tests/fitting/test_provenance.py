import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import B_X, B_Y, learned

from streamols import OLS, MergeError, StateError, from_bytes
from streamols.store import provenance
from streamols.store.provenance import Log, Span

LOG = Log("readings", 0, "here")


def counted(start, stop, log=LOG, malformed=0):
    model = learned(OLS(), B_X[start:stop], B_Y[start:stop])
    model.notes |= provenance.noted_with({}, {log: [Span(start, stop, malformed)]})
    return model


def test_a_merge_remembers_the_union():
    total = sum([counted(3, 5, malformed=1), counted(0, 1, malformed=2), OLS(), counted(1, 3)])
    assert total.weights == {0: 0.8}
    for copy in total, from_bytes(total.to_bytes()), pickle.loads(pickle.dumps(total)), sum([total]):
        assert provenance.recorded(copy.notes) == {LOG: [Span(0, 5, 3)]}
        with pytest.raises(MergeError, match="offsets 2 to 3 of topic 'readings', partition 0 are in both"):
            copy + counted(2, 4)
    assert not total.clone().notes


def test_a_refused_merge_changes_nothing():
    model = counted(0, 3)
    before = model.to_bytes()
    for other in counted(2, 5), model:
        with pytest.raises(MergeError, match="would count twice"):
            model += other
    assert model.to_bytes() == before


@pytest.mark.parametrize("other", [{"topic": "sales"}, {"partition": 1}, {"identity": "there"}], ids=str)
def test_the_same_offsets_of_another_log_merge(other):
    assert (counted(0, 5) + counted(0, 5, LOG._replace(**other))).result().nobs == 10


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 6)), max_size=6))
def test_spans_agree_with_sets(pairs):
    spans = [Span(start, start + length) for start, length in pairs]
    offsets = sorted(offset for span in spans for offset in range(span.start, span.stop))
    if len(set(offsets)) < len(offsets):
        with pytest.raises(MergeError):
            provenance.noted_with({}, {LOG: spans})
    else:
        joined = provenance.recorded(provenance.noted_with({}, {LOG: spans})).get(LOG, [])
        assert [offset for span in joined for offset in range(span.start, span.stop)] == offsets


def test_a_spoilt_record_is_named():
    model = OLS()
    model.notes[provenance.OFFSETS] = {"partition": 3}
    with pytest.raises(StateError, match="not a record of offsets"):
        OLS() + model


def test_the_sum_of_one_model_is_a_copy():
    model = learned(OLS(), B_X, B_Y)
    model.notes["day"] = [1]
    copy = sum([model])
    assert (copy.weights, copy.notes) == ({0: 0.8}, {"day": [1]})
    copy.learn_one({0: 9}, 0)
    copy.notes["day"].append(2)
    assert (model.weights, model.notes) == ({0: 0.8}, {"day": [1]})


def test_a_sum_keeps_a_copy_of_its_left_notes():
    left, right = counted(0, 2), counted(2, 5)
    left.notes["days"], right.notes["days"] = [1], [2]
    total = left + right
    assert (total.notes["days"], provenance.recorded(total.notes)) == ([1], {LOG: [Span(0, 5)]})
    total.notes["days"].append(3)
    assert (left.notes["days"], provenance.recorded(left.notes)) == ([1], {LOG: [Span(0, 2)]})


def test_features_merge_in_any_order():
    columns = {"x": B_X, "z": B_X**2}
    whole = learned(OLS(["z", "x"]), columns, B_Y)
    left, right = (
        learned(OLS(features), {name: values[rows] for name, values in columns.items()}, B_Y[rows])
        for features, rows in [(["z", "x"], slice(2)), (["x", "z"], slice(2, 5))]
    )
    assert list((left + right).weights.items()) == list(whole.weights.items())
    with pytest.raises(MergeError, match="differ in features"):
        left + OLS(["x"])
