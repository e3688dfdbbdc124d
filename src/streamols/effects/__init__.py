"""Fixed effects. Start at effect_sums.py, the statistic that a model with effects holds.

level_sums.py has the sums by level that it learns and merges, and demean.py takes the effects out of them, by the
solver in equations.py. absorbed.py is what a result keeps of the effects.
"""
