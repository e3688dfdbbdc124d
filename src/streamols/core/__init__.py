"""The state and its least squares fit. Start at state.py and solve.py.

Their kernels: accumulate.py sums a batch, update.py merges, factor.py solves, variance.py gives the variances, and
wide.py solves on all cores. groups.py and lanes.py do the same for many states at once, and tracking.py between single
rows. residual_sums.py and higher_moments.py keep further sums beside a state, for robust errors in one pass.
"""
