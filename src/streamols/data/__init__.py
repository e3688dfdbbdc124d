"""From dicts, frames and arrays to checked float64 columns. Start at batch.py, which is what the kernels read.

tables.py reads any library's columns, and values.py, times.py, keys.py and categories.py say what counts as each.
key_index.py numbers keys for groups, effects and clusters. design.py, or formulas/, chooses a model's columns.
packed.py holds checked rows, and ledger.py counts those that were dropped.
"""
