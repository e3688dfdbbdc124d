"""`streamols fit`."""

from argparse import Namespace
from contextlib import closing

from ..errors import StreamolsError
from ..sources.batch import SourceBatch
from ..sources.files import Files
from ..sources.fit import learn_batch
from . import messages
from .building import check_outputs, prepared, read_options
from .checkpoint import Checkpoint
from .checks import check_report
from .live import learn_and_report
from .pictures import Trace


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

        def learn(batch: SourceBatch) -> None:
            learn_batch((trace or plan).learn, model, batch)
            if checkpoint:
                checkpoint.position = batch.position
            progress.add(len(batch.rows), batch.progress)

        def save() -> None:
            if checkpoint:
                checkpoint.save(model)

        return learn_and_report(
            arguments,
            model,
            files.batches(plan.columns, start),
            learn,
            save,
            checkpoint_after=() if files.can_resume else (StreamolsError,),  # a pipe cannot be read again
            print_every=arguments.every,
            unit="rows",
            draw=trace.draw if trace else None,
        )
