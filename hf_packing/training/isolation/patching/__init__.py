"""The functions that `prepare` puts in front of a model's `forward` methods."""
