"""The public models, in river's interface. Start at ols.py.

model.py is what all share: fixed settings, and the `Store` of store.py, which routes rows to a table of states.
migration.py opens the states that earlier releases saved.
"""
