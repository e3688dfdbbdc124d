"""Reading the rows again, for what needs each one's residual."""
