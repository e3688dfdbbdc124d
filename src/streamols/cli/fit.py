"""`streamols fit`."""

from argparse import Namespace
from contextlib import closing
from functools import partial

from ..errors import StreamolsError
from ..sources.batch import Batch, log
from ..sources.files import Files
from ..sources.fit import learn_batch
from . import messages
from .building import check_outputs, prepared, read_options
from .checkpoint import Checkpoint
from .live import Chore, deferred_signals, follow
from .pictures import Trace
from .report import check_has_rows, check_report, final_report, report


def run(arguments: Namespace) -> int:
    messages.announce_compiling()
    with closing(Files(arguments.inputs, read_options(arguments))) as files:
        check_outputs([arguments.save, arguments.checkpoint, arguments.plot], files.paths)
        checkpoint = Checkpoint(arguments, files) if arguments.checkpoint else None
        plan, model = prepared(arguments, files.describe, checkpoint.resume() if checkpoint else None)
        check_report(model, arguments)
        files.agree_on_keys(plan.columns, model.notes)
        trace = Trace(plan, model, arguments) if arguments.plot_kind else None
        start, progress = checkpoint.position if checkpoint else None, messages.Progress()

        def learn(batch: Batch) -> None:
            learn_batch((trace or plan).learn, model, batch)
            if checkpoint:
                checkpoint.position = batch.position
            progress.add(len(batch.rows), batch.progress)

        def print_fit() -> None:
            if checkpoint:  # so that what has been seen is never lost
                checkpoint.save(model)
            report(model, arguments)

        chores = [Chore(print_fit, arguments.every.total_seconds())] if arguments.every else []
        if checkpoint:
            chores.append(Chore(partial(checkpoint.save, model), arguments.checkpoint_every.total_seconds()))
        with deferred_signals() as stop:
            try:
                follow(files.batches(plan.columns, start), learn, chores, stop)
            except StreamolsError:
                if checkpoint and not files.can_resume:  # a pipe's rows cannot be read again
                    checkpoint.save(model)
                raise
            if checkpoint:
                checkpoint.save(model)
            if stop.signal:
                log.warning(f"stopped by {stop.signal.name}; the fit is of the rows read so far")
            check_has_rows(model)  # before an empty model can replace a good one
            try:
                if arguments.save and arguments.save != arguments.checkpoint:
                    model.save(arguments.save)
            finally:  # a full disk must not cost the result too
                result = final_report(model, arguments)
            if trace:
                trace.draw(result)
    return stop.exit_status
