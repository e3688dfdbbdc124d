"""Where a model's states are kept. Start at table.py: named columns, with a row for each key.

arrays.py and objects.py are the learners that fill a table, and buffers.py holds single rows until they are summed.
spec.py has a model's settings, and schema.py the columns that it has met. storage.py is the file format, and
provenance.py the record of which inputs a state has counted.
"""
