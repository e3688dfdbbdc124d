"""`streamols kafka`."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from ..errors import StreamolsError
from ..sources.batch import log
from ..sources.kafka import BrokerError, KafkaTopic
from . import messages
from .building import check_outputs, prepared
from .live import Chore, deferred_signals, follow
from .report import check_has_rows, check_report, final_report, report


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

        def print_fit() -> None:
            run.save()  # so that what has been seen is never lost
            report(model, arguments)

        chores = [Chore(run.save, arguments.checkpoint_every.total_seconds())]
        if arguments.every or not arguments.to_end:
            chores.append(Chore(print_fit, arguments.every.total_seconds() if arguments.every else 5.0))
        run.save()  # where this run starts, should it die before its first message
        with deferred_signals() as stop:
            try:
                follow(run.batches, learn, chores, stop)
            except BrokerError:  # these come between batches, when rows and offsets agree
                run.save()
                raise
            run.save()
            if stop.signal:
                log.warning(f"stopped by {stop.signal.name}; the fit is of the messages read so far")
            check_has_rows(model)  # before an empty model can replace a good one
            try:
                if arguments.save:
                    model.save(arguments.save)
            finally:  # a full disk must not cost the result too
                final_report(model, arguments)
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
