"""Kafka topics. The offsets are kept in the model, so each message counts exactly once."""
