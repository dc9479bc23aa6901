"""Applying a saved model: items, pooling, labels and probes."""
