"""`streamols kafka`."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from ..errors import StreamolsError
from ..fitting.preparation import resume
from ..fitting.topic import KafkaTopic, topic_source
from ..sources.kafka.subscription import BrokerError
from .building import blank_model, check_outputs, request
from .choices import Choice, check_report
from .long_run import Stop, learn, save_and_report


def run(arguments: Namespace) -> int:
    check_outputs(arguments, [arguments.client_config])
    arguments.every = arguments.every or (None if arguments.to_end else timedelta(seconds=5))
    with closing(topic_source(_topic(arguments), arguments.to_end, arguments.where)) as topic:
        learning = resume(topic, blank_model(arguments), request(arguments), arguments.checkpoint)
        check_report(learning.model, arguments)
        Choice.of(arguments, learning.model).remember(learning.model)
        # A broker's errors come between batches, when the rows and the offsets agree.
        with Stop() as stop:
            learn(topic, learning, learning.model, arguments, (BrokerError,), stop)
            save_and_report(learning.model, arguments)
    return stop.exit_status


def _topic(arguments: Namespace) -> KafkaTopic:
    settings: dict[str, str] = {}
    if path := arguments.client_config:
        try:
            settings |= _properties(Path(path).read_text("utf-8-sig").splitlines(), f"{path}, line")
        except UnicodeDecodeError:
            raise StreamolsError(f"{path} is not UTF-8 text") from None
    settings |= _properties(arguments.set, "--set number")
    if arguments.brokers:
        settings["bootstrap.servers"] = arguments.brokers
    if "bootstrap.servers" not in settings:
        raise StreamolsError("name a broker with --brokers, or with bootstrap.servers in --client-config")
    return KafkaTopic(
        arguments.topic,
        settings,
        partitions=arguments.partitions,
        share=arguments.share,
        skip_lost=arguments.skip_lost,
        timeout=arguments.timeout.total_seconds(),
        time_format=arguments.time_format,
        na_values=arguments.na_values,
    )


def _properties(lines: Iterable[str], origin: str) -> dict[str, str]:
    """Settings as librdkafka's tools read them. A bad line is never shown, since it may hold a secret."""
    settings = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            name, equals, value = map(str.strip, line.partition("="))
            if not equals or not name.replace(".", "").replace("_", "").isalnum():
                raise StreamolsError(f"{origin} {number} is not of the form name=value")
            settings[name] = value
    return settings
