"""Dealing rows to the folds of a cross-validation, alike for any source and any split of it."""

import zlib

import numpy as np

from ..inputs.batch import Batch
from ..inputs.keys import code_column
from ..inputs.tables import Table
from ..kernels.blocks import scratch_block
from ..kernels.row_hashes import hash_rows
from ..sources.source import Columns
from ..threads import Ranges, share_rows

FOLD = "fold"


def _as_number(key: object) -> float:
    return (
        float(key) if isinstance(key, int | float) else float(zlib.crc32(str(key).encode(errors="replace")))
    )


def folds_of(table: Table, columns: Columns, count: int) -> np.ndarray:
    """Each row's fold, by a hash of its values in these columns."""
    numbers, labels = (
        [name for name, role in columns.items() if (role == "label") == is_label]
        for is_label in (False, True)
    )
    coded = (code_column(table.column(name), name) for name in labels)
    keys = Batch.of_arrays(
        (), [np.array(list(map(_as_number, keys)))[codes] for codes, keys in coded] or [np.empty(0)], False
    )
    batch = Batch((), table.sources(numbers) + keys.sources[: len(labels)], table.length)
    salts = np.array(
        [zlib.crc32(str(name).encode(errors="replace")) * 0x7F4A7C15 for name in numbers + labels], np.int64
    )
    hashes = np.zeros(table.length, np.int64)

    def fill(ranges: Ranges) -> None:
        block = scratch_block(len(salts))
        for start, stop in ranges:
            piece = batch.piece(start, stop)
            hash_rows(hashes[start:stop], piece.table, salts, block, block.view(np.int64))

    share_rows(fill, table.length, max(4096, 2**21 // len(salts)), len(salts))
    return (hashes >> 11) % count
