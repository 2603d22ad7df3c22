"""Dividing a trainer's optimizer step afresh, over passes and ranks."""
