"""R-style formulas. Start at formula.py, which parses one, and design.py, which makes a model's columns of it.

factors.py reads each factor, and lists all that one can compute: nothing in a formula is ever run as code.
coding.py chooses and names the dummies, and batches.py computes a table's columns.
"""
