import datetime as dt
import json
import logging
import sys
import threading
import time

import pytest
from engine_cases import CASES, PLAIN, assert_same_fit, readings, require_engine

import streamols
from streamols import OLS, KafkaTopic, MergeError, StreamolsError, fit, load

require_engine("confluent_kafka")

from confluent_kafka import KafkaError  # noqa: E402
from mock_kafka import FIND_COORDINATOR, LIST_OFFSETS, MockCluster  # noqa: E402

DATA = readings()
MESSAGES = DATA.to_dict("records")
B = [{"x": x, "y": y} for x, y in enumerate([1, 3, 2, 5, 4])]
KEYS = [7, "7", "007", "a", "NA", 2.5, "2.5", True, "true", 2**70]
MALFORMED = [
    b"",
    b"  ",
    b"not json",
    b"\xff\xfe\x00",
    b"7",
    b"null",
    b'[{"x": 1, "y": 1}]',
    b'{"x": 1, "y": ',
    b'{"x": 1, "y": 1}\n{"x": 1, "y": 1}',
    b'{"x": 1, "y": 1}{"x": 1, "y": 1}',
    b'{"x": "many", "y": 1}',
    b'{"x": [1], "y": 1}',
    b'{"x": 1, "y": Infinity}',
    b'{"x": 1e300, "y": 1}',
    b"[" * 100_000,
]


@pytest.fixture
def kafka():
    with MockCluster() as cluster:
        yield cluster


def topic_of(kafka, **options):
    return KafkaTopic("readings", kafka.settings | options.pop("settings", {}), **options)


def until(models, nobs):
    deadline = time.monotonic() + 30
    return next(m for m in models if m.result().nobs >= nobs or time.monotonic() > deadline)


@pytest.mark.parametrize("case", CASES)
def test_the_fit_is_the_batch_fit(kafka, case):
    kafka.send(MESSAGES)
    assert_same_fit(fit(topic_of(kafka), **CASES[case]()), fit(DATA, **CASES[case]()))


def test_a_row_window_sees_a_partition_in_order(kafka):
    kafka.send([*MESSAGES[:590], MESSAGES[0] | {"x": 1e300}, *MESSAGES[590:]], partition=2)
    model = fit(topic_of(kafka), model=streamols.RollingOLS(50, missing="drop"), **PLAIN)
    assert_same_fit(model, fit(DATA[-50:], **PLAIN))


def test_a_model_goes_on_from_its_offsets(kafka):
    topic = topic_of(kafka)
    kafka.send(MESSAGES[:101])
    model = fit(topic, **PLAIN)
    assert topic.offsets(model) == {0: 26, 1: 25, 2: 25, 3: 25}
    assert fit(topic, model=model).result().nobs == 101
    kafka.send(MESSAGES[101:])
    assert_same_fit(fit(topic, model=model), fit(DATA, **PLAIN))


def test_follow_yields_copies_that_are_already_saved(kafka, tmp_path):
    path, topic = tmp_path / "live.ols", topic_of(kafka)
    kafka.send(MESSAGES[:100])
    models = topic.follow("y", checkpoint=path, every=0)
    early = until(models, 100)
    assert load(path).to_bytes() == early.to_bytes()
    kafka.send(MESSAGES[100:300])
    assert (until(models, 300).result().nobs, early.result().nobs) == (300, 100)
    models.close()
    kafka.send(MESSAGES[300:])
    *_, last = topic.follow("y", checkpoint=path, to_end=True)
    assert_same_fit(last, fit(DATA, "y"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": ["x"]}, "differ in features"),
        ({"weights": "w"}, "`weights=None`, not 'w'"),
        ({"model": OLS(l2=1, missing="drop")}, "differ in l2"),
    ],
)
def test_a_checkpoint_refuses_other_settings(kafka, tmp_path, change, message):
    kafka.send(MESSAGES)
    run = {"checkpoint": tmp_path / "live.ols", "to_end": True} | PLAIN
    list(topic_of(kafka).follow(**run))
    with pytest.raises(StreamolsError, match=f"cannot resume from .*live.ols: .*{message}"):
        list(topic_of(kafka).follow(**run | change))


def test_a_file_that_is_no_checkpoint_of_the_topic_is_left_alone(kafka, tmp_path):
    fit(DATA, **PLAIN).save(path := tmp_path / "other.ols")
    with pytest.raises(StreamolsError, match="has no offsets of the topic 'readings'"):
        list(topic_of(kafka).follow(checkpoint=path, to_end=True, **PLAIN))


def test_consumers_split_the_partitions_and_their_states_merge(kafka):
    kafka.send(MESSAGES[:400])
    parts = [fit(topic_of(kafka, share=(i, 3)), **PLAIN) for i in range(3)]
    assert [sorted(topic_of(kafka).offsets(part)) for part in parts] == [[0, 3], [1], [2]]
    total = sum(parts)
    with pytest.raises(MergeError, match="offsets 0 to 99 of topic 'readings', partition 3"):
        total + fit(topic_of(kafka, partitions=[3]), **PLAIN)
    kafka.send(MESSAGES[400:])
    assert_same_fit(fit(topic_of(kafka), model=total), fit(DATA, **PLAIN))


@pytest.mark.parametrize(
    "bad", [*([message] for message in MALFORMED), MALFORMED], ids=lambda m: repr(m)[:30]
)
def test_a_malformed_message_is_counted_and_reported(kafka, caplog, bad):
    kafka.send([*bad, *B[:2], *bad, *B[2:]], partition=1)
    topic = topic_of(kafka)
    model = fit(topic, "y")
    assert (model.result().params, model.result().nobs) == ({"Intercept": 1.4, "x": 0.8}, 5)
    assert (topic.malformed(model), topic.offsets(model)[1]) == (2 * len(bad), 5 + 2 * len(bad))
    assert "skipped offset 0 of topic 'readings', partition 1: " in caplog.text


@pytest.mark.parametrize("company", [[], [b"junk"], [b'{"x": NaN, "y": 1}']], ids=repr)
def test_json_as_producers_write_it(kafka, company):
    forms = [
        b'{"x": false, "y": true}\n',
        json.dumps(B[1], indent=2),
        b'{"y": "2", "x": " 2.0", "more": {"x": 9}}',
        b'{"x": 3e0, "y": 5}\r\n',
        b'{"x": 4, "y": 4}',
        b'{"x": null, "y": 1}',
        b'{"x": "NA", "y": 1}',
        b'{"y": 1}',
    ]
    kafka.send([*forms, *company], partition=0)
    model = fit(topic_of(kafka), "y", features=["x"])
    assert model.result().params == {"Intercept": 1.4, "x": 0.8}
    assert model.result().n_dropped + topic_of(kafka).malformed(model) == 3 + len(company)


@pytest.mark.parametrize("company", [[], [b'{"x": NaN, "y": 1, "k": 7}']], ids=repr)
def test_keys_keep_their_json_type(kafka, company):
    kafka.send([*(row | {"k": key} for row in B for key in KEYS), *company], partition=0)
    groups = fit(topic_of(kafka), "y", model=streamols.Grouped(OLS(missing="drop"), by="k"))
    assert {key: groups[key].weights["x"] for key in groups} == dict.fromkeys(KEYS, 0.8)


@pytest.mark.parametrize(
    ("spell", "time_format"),
    [
        (dt.datetime.isoformat, None),
        (lambda t: t.replace(tzinfo=None).isoformat(), None),
        (lambda t: int(t.timestamp() * 1000), "ms"),
        (lambda t: t.strftime("%d/%m/%Y %H:%M:%S"), "%d/%m/%Y %H:%M:%S"),
    ],
)
def test_times(kafka, spell, time_format):
    messages = [m | {"stamp": spell(dt.datetime.fromtimestamp(m["stamp"], dt.UTC))} for m in MESSAGES]
    kafka.send([*messages, MESSAGES[0] | {"stamp": "teatime"}])
    topic, only_x = topic_of(kafka, time_format=time_format), {"features": ["x"]}
    model = fit(topic, **CASES["time decay"]() | only_x)
    assert_same_fit(model, fit(DATA, **CASES["time decay"]() | only_x))
    assert topic.malformed(model) == 1


def test_a_stray_field_is_no_feature_and_a_misspelt_one_is_named(kafka):
    kafka.send([{"hello": 1}, B[0] | {"retries": 3}, *B[1:]], partition=0)
    assert fit(topic_of(kafka), "y").weights == {"x": 0.8}
    with pytest.raises(StreamolsError, match="'readings' has no column 'Y'; did you mean 'y'"):
        fit(topic_of(kafka), "Y")
    kafka.send([b"\x00avro"] * 3, partition=1)
    with pytest.raises(StreamolsError, match="none of the first 3 messages"):
        fit(topic_of(kafka, partitions=[1]), "y")
    assert fit(topic_of(kafka, partitions=[2]), "y", features=["x"]).result().nobs == 0


def test_a_field_of_text_is_refused_as_a_feature(kafka):
    kafka.send(MESSAGES)
    with pytest.raises(StreamolsError, match="'city' holds text"):
        fit(topic_of(kafka), "y", features=["city"])


def test_rows_that_a_formula_refuses_do_not_stop_the_stream(kafka):
    odd = [MESSAGES[0] | change for change in ({"x": -1}, {"city": 3}, {"city": 4}, {"x": 0})]
    kafka.send([*MESSAGES[:300], *odd, *MESSAGES[300:]], partition=0)
    model = fit(topic_of(kafka), **CASES["formula"]())
    assert_same_fit(model, fit(DATA, **CASES["formula"]()))
    assert model.result().n_dropped + topic_of(kafka).malformed(model) == len(odd)


def test_a_partition_that_becomes_ours_is_read_from_its_start(kafka):
    kafka.send(MESSAGES)
    topic = topic_of(kafka, partitions=[0, 1, 2], timeout=1)
    models = topic.follow(every=0, **PLAIN)
    until(models, 450)
    topic.partitions = None  # the mock cannot add a partition, but this shows the consumer a new one
    assert_same_fit(until(models, 600), fit(DATA, **PLAIN))
    models.close()


def test_latest_applies_only_to_a_first_run(kafka):
    topic = topic_of(kafka, settings={"auto.offset.reset": "latest"})
    kafka.send(MESSAGES[:100])
    model = fit(topic, **PLAIN)
    kafka.send(MESSAGES[100:])
    assert_same_fit(fit(topic, model=model), fit(DATA[100:], **PLAIN))


@pytest.mark.parametrize("partition", [0, 1], ids=["read before", "empty before"])
def test_offsets_lost_to_retention(kafka, caplog, partition):
    kafka.send(B, partition=0)
    model = fit(topic_of(kafka), "y")
    kafka.overflow(partition)
    loss = rf"offsets {5 - 5 * partition} to \d+ of topic 'readings', partition {partition} were deleted"
    with pytest.raises(StreamolsError, match=f"{loss}.*skip_lost"):
        fit(topic_of(kafka), model=model)
    assert 5 < fit(topic_of(kafka, skip_lost=True), model=model).result().nobs < 5 + 14
    assert "are not in the fit" in caplog.text


@pytest.mark.parametrize("skip_lost", [False, True])
def test_offsets_lost_while_running(kafka, caplog, skip_lost):
    kafka.send(B, partition=0)
    models = topic_of(kafka, settings={"queued.min.messages": 1}, skip_lost=skip_lost).follow("y", every=0)
    until(models, 5)
    kafka.overflow(0)  # the client's queue is full, so it falls behind
    kafka.send(B, partition=1)
    if skip_lost:
        last = next(m for m in models if [topic_of(kafka).offsets(m)[p] for p in (0, 1)] == [19, 5])
        spans = [span for spans in streamols.store.provenance.recorded(last.notes).values() for span in spans]
        assert last.result().nobs == sum(span.stop - span.start for span in spans) < 24
        models.close()
    else:
        with pytest.raises(StreamolsError, match="partition 0 were deleted"):
            until(models, 24)


def test_offsets_of_another_cluster_or_beyond_the_end_are_refused(kafka):
    kafka.send(B)
    model, other = fit(topic_of(kafka), "y"), MockCluster()
    other.send(B)
    with pytest.raises(StreamolsError, match="but this is the cluster"):
        fit(topic_of(other), model=model)
    other.stop()
    first = min(streamols.store.provenance.recorded(model.notes))
    model.notes |= streamols.store.provenance.noted_with(
        model.notes, {first: [streamols.store.provenance.Span(2, 9)]}
    )
    with pytest.raises(StreamolsError, match="ends at offset 2, but the model has counted up to 9"):
        fit(topic_of(kafka), model=model)


def test_tombstones_are_counted_apart(kafka, caplog):
    kafka.send([None, *B, None, b"junk"], partition=0)
    topic = topic_of(kafka)
    model = fit(topic, "y")
    assert (model.nobs, topic.tombstones(model), topic.malformed(model)) == (5, 2, 1)


@pytest.mark.parametrize("stamp", [1700000000000, 45000, 20250101])
def test_a_time_of_unknown_unit_is_an_error_as_in_a_file(kafka, stamp):
    kafka.send([row | {"t": stamp} for row in B])
    with pytest.raises(StreamolsError, match=f"column 't': {stamp} is no likely time.*give its unit"):
        fit(topic_of(kafka), "y", time="t", model=streamols.RollingOLS(dt.timedelta(hours=1)))


def test_an_old_client_library_is_refused(kafka, monkeypatch):
    monkeypatch.setattr("confluent_kafka.libversion", lambda: ("2.13.0", 0x020D00FF))
    with pytest.raises(StreamolsError, match=r"librdkafka 2.13.0 can lose messages.*>=2.13.2"):
        fit(topic_of(kafka), "y")


def test_a_topic_made_again_is_refused_on_resuming_and_while_followed(kafka):
    kafka.send(MESSAGES[:100])
    models = topic_of(kafka, timeout=1).follow(every=0, **PLAIN)
    model = until(models, 100)
    kafka.remake_topic()
    kafka.send(MESSAGES[100:400])
    for attempt in lambda: fit(topic_of(kafka), model=model), lambda: until(models, 400):
        with pytest.raises(StreamolsError, match="deleted and made again"):
            attempt()


def test_a_log_cut_short_and_regrown_is_refused_but_a_new_leader_is_not(kafka):
    kafka.send(B, partition=0)
    model = fit(topic_of(kafka), "y")
    kafka.elect_leader(0)
    kafka.send(B, partition=0)
    assert fit(topic_of(kafka), model=model.clone(include_attributes=True)).nobs == 10
    kafka.remake_topic()  # the mock's one way to lose the end of a log
    model.notes["streamols.kafka"]["readings"]["id"] = ""
    kafka.send(B[:3], partition=0)
    kafka.elect_leader(0)
    kafka.send(B, partition=0)
    with pytest.raises(StreamolsError, match=r"cut short or rewritten.*truncation detected at offset 5"):
        fit(topic_of(kafka), model=model)


@pytest.mark.parametrize(
    ("request_kind", "error", "times"),
    [
        (FIND_COORDINATOR, KafkaError.GROUP_AUTHORIZATION_FAILED, 100),
        (LIST_OFFSETS, KafkaError.NOT_LEADER_FOR_PARTITION, 8),
        (LIST_OFFSETS, KafkaError.UNKNOWN_TOPIC_OR_PART, 8),
    ],
)
def test_refusals_that_pass_or_do_not_matter(kafka, request_kind, error, times):
    kafka.send(B)
    kafka.refuse(request_kind, error, times)
    assert fit(topic_of(kafka), "y").weights == {"x": 0.8}


def test_a_topic_that_is_about_to_be_made_is_waited_for(kafka):
    maker = threading.Timer(0.3, kafka.send, [B])
    maker.start()
    assert until(topic_of(kafka).follow("y", features=["x"], every=0), 5).weights == {"x": 0.8}
    maker.join()


def test_an_unknown_topic_or_partition(kafka):
    kafka.send(B)
    with pytest.raises(StreamolsError, match=f"Kafka at {kafka.address} has no topic 'raedings'"):
        fit(KafkaTopic("raedings", kafka.settings, timeout=0.3), "y")
    with pytest.raises(StreamolsError, match="has partitions 0 to 3, not 4"):
        fit(topic_of(kafka, partitions=[3, 4]), "y")
    with pytest.raises(StreamolsError, match=r"no partition .* falls to this consumer"):
        fit(topic_of(kafka, share=(4, 5)), "y")


def test_a_broker_that_stops_or_was_never_there(kafka):
    kafka.send(B)
    topic = topic_of(kafka, timeout=1)
    models = topic.follow("y", every=0)
    until(models, 5)
    kafka.stop()
    for attempt in lambda: list(models), lambda: fit(topic, "y"):
        with pytest.raises(StreamolsError, match=f"cannot reach Kafka at {kafka.address}: .*[cC]onnect"):
            attempt()


def test_settings_reach_the_client_and_secrets_reach_nothing_else(kafka, caplog, capfd):
    kafka.send(B)
    caplog.set_level(logging.DEBUG)
    secrets = {"sasl.username": "reader", "sasl.password": "hunter2", "sasl.mechanism": "PLAIN"}
    topic = topic_of(kafka, settings=secrets | {"debug": "conf"})
    shown = [repr(topic), fit(topic, "y").to_bytes().decode("latin-1")]
    for more, message in [
        ({"security.protocol": "SASL_SSL"}, "cannot reach Kafka.*SSL"),  # the mock speaks only plain text
        ({"security.protocol": "hunter2"}, r"Invalid value \"\[redacted\]\""),
        ({"sasl.pasword": "hunter2"}, "No such configuration property"),
    ]:
        with pytest.raises(StreamolsError, match=message) as caught:
            fit(topic_of(kafka, settings=secrets | more, timeout=1), "y")
        shown.append(str(caught.value))
    logged = capfd.readouterr().err
    assert "sasl.password" in logged
    assert "hunter2" not in "".join([*shown, logged, caplog.text])


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(StreamolsError, match=r"pip install confluent-kafka"):
        KafkaTopic("readings", {"bootstrap.servers": "127.0.0.1:1"})
