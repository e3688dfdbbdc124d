"""librdkafka's mock cluster, which speaks the Kafka protocol on loopback. Its topics have four partitions.

confluent-kafka does not wrap the calls that steer it (rdkafka_mock.h), so they are made through ctypes.
"""

import ctypes
import json
from pathlib import Path

import confluent_kafka
import pytest
from confluent_kafka import Producer

# A symbol is also looked up in the libraries that the extension module has loaded.
_LIBRARY = ctypes.CDLL(str(Path(confluent_kafka.cimpl.__file__)))
for _name in "conf_new", "new", "mock_cluster_new":
    getattr(_LIBRARY, f"rd_kafka_{_name}").restype = ctypes.c_void_p
_LIBRARY.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
LIST_OFFSETS, FIND_COORDINATOR = 2, 10  # the protocol's numbers for these requests


class MockCluster:
    def __init__(self):
        settings = ctypes.c_void_p(_LIBRARY.rd_kafka_conf_new())
        _LIBRARY.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
        self._owner = ctypes.c_void_p(_LIBRARY.rd_kafka_new(0, settings, None, 0))
        self._cluster = ctypes.c_void_p(_LIBRARY.rd_kafka_mock_cluster_new(self._owner, 1))
        self.address = _LIBRARY.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        self.settings = {"bootstrap.servers": self.address, "fetch.wait.max.ms": 20}
        if hasattr(_LIBRARY, "rd_kafka_mock_set_controller_id"):
            self._call("set_controller_id", 1)  # without a controller, no topic's ID can be asked for
        self._new_producer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _call(self, name, *arguments):
        getattr(_LIBRARY, f"rd_kafka_mock_{name}")(self._cluster, *arguments)

    def _new_producer(self):
        self.producer = Producer({"bootstrap.servers": self.address, "log_level": 0, "linger.ms": 0})

    def send(self, messages, topic="readings", partition=None):
        """Send dicts as JSON and anything else as it is, by default to the partitions in turn."""
        self.producer.list_topics(topic, timeout=10)  # makes the topic
        for number, message in enumerate(messages):
            value = json.dumps(message) if isinstance(message, dict) else message
            self.producer.produce(topic, value, partition=number % 4 if partition is None else partition)
        assert self.producer.flush(30) == 0

    def overflow(self, partition):
        """Make a partition drop its oldest messages: it keeps about 5 MiB."""
        for _ in range(14):
            self.send([{"x": 1, "y": 1, "filler": "." * 500_000}], partition=partition)

    def remake_topic(self):
        if not hasattr(_LIBRARY, "rd_kafka_mock_topic_delete"):
            pytest.skip("this librdkafka's mock cannot delete a topic")
        self._call("topic_delete", b"readings")
        self._call("topic_create", b"readings", 4, 1)
        self._new_producer()

    def elect_leader(self, partition):
        """Start a new leader epoch."""
        self._call("partition_set_leader", b"readings", partition, 1)

    def refuse(self, request, code, times):
        self._call(
            "push_request_errors_array",
            request,
            ctypes.c_size_t(times),
            (ctypes.c_int * times)(*[code] * times),
        )

    def stop(self):
        if self.producer is not None:
            self.producer = None
            self._call("cluster_destroy")
            _LIBRARY.rd_kafka_destroy(self._owner)
