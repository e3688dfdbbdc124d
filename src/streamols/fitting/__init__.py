"""From any source of rows to fitted models and their results.

api.py has `fit` and `regress`, which like the command are a few lines over the `Job` in job.py: start there.
learning.py feeds a model from batches, readout.py reads fits from it, and distributed.py keeps results on a cluster.
small_frames.py is `regress` with no job, for one small frame.
path_rows.py gives a row of output for each row, and distributed.py does that on a cluster.
"""
