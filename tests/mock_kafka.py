"""librdkafka's mock cluster, which speaks the Kafka protocol on loopback. Its topics have four partitions."""

import json

from confluent_kafka import Producer


class MockCluster:
    def __init__(self):
        self.producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, "linger.ms": 0})
        [broker] = self.producer.list_topics(timeout=10).brokers.values()
        self.address = f"{broker.host}:{broker.port}"
        self.settings = {"bootstrap.servers": self.address, "fetch.wait.max.ms": 20}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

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

    def stop(self):
        self.producer = None
