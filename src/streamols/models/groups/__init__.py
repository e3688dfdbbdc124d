"""A state for each key."""
