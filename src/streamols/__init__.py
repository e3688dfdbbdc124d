"""Exact, fast, mergeable least squares for streams and shards."""
