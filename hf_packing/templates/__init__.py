"""Rows to token ids and labels."""
