"""Messages as Schema Registry, Kafka Connect, Avro and Protobuf write them."""

import base64
import datetime as dt
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from engine_cases import require_engine

from streamols import KafkaTopic, RollingOLS, StreamolsError, fit

for module in "confluent_kafka", "fastavro":
    require_engine(module)

from confluent_kafka.schema_registry import SchemaRegistryClient  # noqa: E402
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer  # noqa: E402
from confluent_kafka.serialization import MessageField, SerializationContext  # noqa: E402
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2, wrappers_pb2  # noqa: E402
from google.protobuf.duration_pb2 import Duration  # noqa: E402
from mock_kafka import MockCluster  # noqa: E402

B = [{"x": x, "y": y} for x, y in enumerate([1, 3, 2, 5, 4])]
FRAME = b"\0\0\0\0\x0a"  # the ID's last byte is a line feed
TIME = {"type": "long", "logicalType": "timestamp-millis"}
FIELDS = {"x": "int", "y": ["null", "double"], "at": TIME}
SCHEMA = json.dumps(
    {"type": "record", "name": "r", "fields": [{"name": n, "type": t} for n, t in FIELDS.items()]}
)


@pytest.fixture
def kafka():
    with MockCluster() as cluster:
        yield cluster


class Registry(BaseHTTPRequestHandler):
    """It holds the one schema, as number 1."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = self.server.status if "associations" not in self.path else 404
        known = {"id": 1, "schema": SCHEMA, "subject": "readings-value", "version": 1}
        body = json.dumps(known if status == 200 else {"error_code": status, "message": "no"}).encode()
        body = self.server.page or body
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        server.status, server.page = 200, None
        server.client = lambda: SchemaRegistryClient(
            {"url": f"http://127.0.0.1:{server.server_port}", "max.retries": 0}
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def framed(row):
    return FRAME + json.dumps(row).encode()


def enveloped(row):
    return {"schema": {"type": "struct", "fields": [{"field": name} for name in row]}, "payload": row}


@pytest.mark.parametrize("wrap", [framed, enveloped])
@pytest.mark.parametrize("plain", [0, 2, 3])
def test_wrapped_json_is_read_from_the_start_or_on_resuming(kafka, wrap, plain):
    topic, messages = KafkaTopic("readings", kafka.settings), [*B[:plain], *map(wrap, B[plain:])]
    kafka.send(messages[:2], partition=0)
    model = fit(topic, "y")
    kafka.send(messages[2:], partition=0)
    assert (fit(topic, model=model).weights, model.nobs, topic.malformed(model)) == ({"x": 0.8}, 5, 0)


def test_avro_through_a_registry(kafka, registry):
    encode, start = AvroSerializer(registry.client(), SCHEMA), dt.datetime(2025, 1, 1, tzinfo=dt.UTC)
    rows = [row | {"at": start + dt.timedelta(minutes=row["x"])} for row in [*B, {"x": 4, "y": None}]]
    messages = [encode(row, SerializationContext("readings", MessageField.VALUE)) for row in rows]

    def topic():
        return KafkaTopic("readings", kafka.settings, decode=AvroDeserializer(registry.client()))

    kafka.send(messages[:2], partition=0)
    model = fit(topic(), "y", time="at", model=RollingOLS(dt.timedelta(hours=1), missing="drop"))
    kafka.send([*messages[2:], messages[0][:7], None], partition=0)
    # Neither a decoder that is forgotten nor a registry that is down costs a message.
    with pytest.raises(StreamolsError, match=r"none of the first .* give KafkaTopic a decode function"):
        fit(KafkaTopic("readings", kafka.settings), time="at", model=model)
    registry.status = 503
    with pytest.raises(StreamolsError, match="decode failed at offset 2 of partition 0"):
        fit(topic(), time="at", model=model)
    registry.status = 200
    assert fit(topic(), time="at", model=model).weights == {"x": 0.8}
    assert (model.nobs, model.n_dropped, topic().malformed(model), topic().tombstones(model)) == (5, 1, 1, 1)


def test_protobuf_leaves_out_zeros_that_are_values(kafka):
    kafka.send([*(Duration(seconds=row["x"], nanos=row["y"]).SerializeToString() for row in B), b"\xff"])
    model = fit(topic := KafkaTopic("readings", kafka.settings, decode=Duration.FromString), "nanos")
    assert (model.weights, model.nobs, topic.malformed(model)) == ({"seconds": 0.8}, 5, 1)


@pytest.mark.parametrize("page", [b"<html>Please log in</html>", b"\xff\xfe\xff", b'{"schema": "<html>"}'])
def test_a_registry_that_answers_with_a_page_costs_no_message(kafka, registry, page):
    encode, at = AvroSerializer(registry.client(), SCHEMA), dt.datetime(2025, 1, 1, tzinfo=dt.UTC)
    context = SerializationContext("readings", MessageField.VALUE)
    messages = [encode(row | {"at": at}, context) for row in B * 6]
    # The last ten have a schema that the consumer has yet to fetch.
    kafka.send([*messages[:20], *(b"\0\0\0\0\2" + message[5:] for message in messages[20:])], partition=0)
    decode = AvroDeserializer(registry.client())
    decode(messages[0], context)
    topic, registry.page = KafkaTopic("readings", kafka.settings, decode=decode), page
    with pytest.raises(StreamolsError, match="decode failed at offset 20"):
        fit(topic, "y", features=["x"])
    registry.page = None
    model = fit(
        topic := KafkaTopic("readings", kafka.settings, decode=AvroDeserializer(registry.client())), "y"
    )
    assert (model.weights, model.nobs, topic.malformed(model)) == ({"x": 0.8}, 30, 0)


def test_protobuf_times_and_wrappers_are_their_values(kafka):
    imports = [timestamp_pb2.DESCRIPTOR.name, wrappers_pb2.DESCRIPTOR.name]
    file = descriptor_pb2.FileDescriptorProto(name="reading.proto", syntax="proto3", dependency=imports)
    fields = file.message_type.add(name="Reading").field
    kinds = {"at": "Timestamp", "lasted": "Duration", "x": "Int64Value", "y": "DoubleValue"}
    file.dependency.append(Duration.DESCRIPTOR.file.name)
    for number, (name, kind) in enumerate(kinds.items(), 1):
        fields.add(name=name, number=number, type="TYPE_MESSAGE", type_name=f".google.protobuf.{kind}")
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    reading = message_factory.GetMessageClass(added.message_types_by_name["Reading"])
    rows = [
        reading(at={"seconds": 1_700_000_000 + x}, lasted={"seconds": x}, x={"value": x}, y={"value": y})
        for x, y in enumerate([1, 3, 2, 5, 4])
    ]
    kafka.send([row.SerializeToString() for row in [*rows, reading(x={"value": 9})]], partition=0)
    topic = KafkaTopic("readings", kafka.settings, decode=reading.FromString)
    for feature in "at", "lasted", "x":
        model = fit(topic, "y", features=[feature])
        assert (model.weights, model.n_dropped, topic.malformed(model)) == ({feature: 0.8}, 1, 0)


def test_connect_decimals_are_their_values(kafka):
    decimal = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    schema = {"type": "struct", "fields": [decimal | {"field": "x"}, {"type": "double", "field": "y"}]}
    cells = [base64.b64encode((100 * row["x"] - 250).to_bytes(2, signed=True)).decode() for row in B]
    kafka.send([{"schema": schema, "payload": row | {"x": x}} for row, x in zip(B, cells, strict=True)])
    assert fit(KafkaTopic("readings", kafka.settings), "y").result().params == {"Intercept": 3.4, "x": 0.8}
