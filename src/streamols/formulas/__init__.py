"""Formulas: from R-style terms to a model's columns. Nothing in a formula is ever run as code."""
