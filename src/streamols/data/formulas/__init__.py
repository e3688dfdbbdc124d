"""R-style formulas. Start at formula.py, which parses one, and design.py, which makes a model's columns of it.

grammar.py multiplies the terms out, factors.py reads each factor, and functions.py lists all that one can compute:
nothing in a formula is ever run as code. coding.py chooses and names the dummies, and batches.py computes the columns.
"""
