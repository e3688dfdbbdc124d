"""The mutable part of a model: where its states are kept, and how rows reach them."""
