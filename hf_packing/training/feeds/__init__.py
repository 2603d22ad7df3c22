"""Loaders which give every rank as many batches and every example once."""
