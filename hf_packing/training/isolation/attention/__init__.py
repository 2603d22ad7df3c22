"""Attention for each example by itself, in packs and in trees of shared prefixes."""
