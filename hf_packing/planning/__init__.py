"""Lengths to packs, batches and rank shares. Nothing here sees a token."""
