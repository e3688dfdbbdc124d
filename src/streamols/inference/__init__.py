"""What a fit says: estimates, their uncertainty, tests and tables."""
