"""Fourth moments, for robust errors and tests of the residuals."""
