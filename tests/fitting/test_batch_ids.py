import pytest
from engine_cases import PLAIN, assert_same_fit, readings

from streamols import OLS, DataError, Grouped, MergeError, RollingOLS, StreamolsError, fit, from_bytes

DATA = readings()
BATCHES = [DATA[start : start + 200] for start in (0, 200, 400)]


@pytest.mark.parametrize("blank", [OLS(), RollingOLS(450), Grouped(OLS(), by="store")])
def test_a_replayed_batch_counts_once_across_a_save(blank, caplog):
    model = blank.clone()
    for number in 0, 1, 1, 2, 0:
        model = from_bytes(fit(BATCHES[number], model=model, batch_id=number, **PLAIN).to_bytes())
    assert_same_fit(model, fit(DATA, model=blank.clone(), **PLAIN))
    assert caplog.text.count("has counted already") == 2


def test_a_batch_that_failed_is_not_counted_and_a_replay_is_not_read():
    model = fit(BATCHES[0], batch_id=0, **PLAIN)
    bad = BATCHES[1].assign(x=float("inf"))
    with pytest.raises(DataError):
        fit(bad, model=model, batch_id=1)
    assert fit(BATCHES[1], model=model, batch_id=1).nobs == 400
    assert fit(bad, model=model, batch_id=1) is model


def test_batches_may_come_in_any_order_and_from_files(tmp_path):
    model = OLS()
    for number in 2, 0, 2, 1, 0:
        BATCHES[number].to_parquet(path := tmp_path / f"{number}.parquet")
        fit(path, model=model, batch_id=number, **PLAIN)
    assert_same_fit(model, fit(DATA, **PLAIN))


def test_streams_are_told_apart_by_name_and_a_merge_keeps_their_numbers():
    east, west = (fit(rows, batch_id=(name, 0), **PLAIN) for rows, name in zip(BATCHES, "ew", strict=False))
    total = east + west
    assert fit(BATCHES[1], model=total, batch_id=("w", 0)).nobs == 400
    assert fit(BATCHES[2], model=total, batch_id=0).nobs == 600
    with pytest.raises(MergeError, match="0 to 0 of the batches of stream 'e' are in both"):
        total + east


@pytest.mark.parametrize("batch_id", [-1, 1.5, "7", ("a", "b")])
def test_an_id_that_is_no_number_is_refused(batch_id):
    with pytest.raises(StreamolsError, match="batch_id must be a whole number"):
        fit(DATA, batch_id=batch_id, **PLAIN)
