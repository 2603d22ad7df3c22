"""Collators, samplers and checks for training. The only folder that imports torch."""
