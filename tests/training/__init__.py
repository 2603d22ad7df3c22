"""A package, so that its tests can import each other although `benchmarks/training.py` is on the path."""
