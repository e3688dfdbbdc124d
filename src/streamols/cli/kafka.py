"""`streamols kafka`."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path

from ..errors import StreamolsError
from ..sources.kafka import BrokerError, KafkaTopic
from . import messages
from .building import check_outputs, prepared
from .checks import check_report
from .live import learn_and_report


def run(arguments: Namespace) -> int:
    topic = _topic(arguments)
    from ..sources.kafka.reader import Messages  # now that the topic has found its library
    from ..sources.kafka.run import Run

    messages.announce_compiling()
    check_outputs(
        [arguments.save, arguments.checkpoint, arguments.plot], filter(None, [arguments.client_config])
    )
    with closing(
        Run(topic, partial(prepared, arguments), None, arguments.checkpoint, arguments.to_end)
    ) as run:
        model, progress = run.model, messages.Progress()
        check_report(model, arguments)

        def learn(batch: Messages) -> None:
            run.learn(batch)
            progress.add(len(batch.values), None)

        run.save()  # where this run starts, should it die before its first message
        return learn_and_report(
            arguments,
            model,
            run.batches,
            learn,
            run.save,
            checkpoint_after=(BrokerError,),  # these come between batches, when rows and offsets agree
            print_every=arguments.every or (None if arguments.to_end else timedelta(seconds=5)),
            unit="messages",
        )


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
