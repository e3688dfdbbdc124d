"""Every standard error, from one pass or two. Start at kinds.py, where each kind declares the sum that it needs.

sums.py has those sums, second_pass.py gives them the rows' scores, and kernels.py has their loops.
cluster_grams.py has what the jackknife and the wild bootstrap need.
"""
