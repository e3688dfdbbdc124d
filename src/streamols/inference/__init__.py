"""What a fit says. Start at result.py, a frozen face over plain functions of the `Regression` in regression.py.

The other files are named for their statistics. pooling.py makes one fit of many groups' states.
"""
