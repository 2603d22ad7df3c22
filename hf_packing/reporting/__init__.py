"""The account of a dataset: what it holds, and what was left out of it."""
