"""From a source and a request to a fitted model."""
