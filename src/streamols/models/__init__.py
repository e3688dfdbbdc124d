"""The public models: thin, and in river's interface."""
