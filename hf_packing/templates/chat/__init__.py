"""Conversations through a model's own chat template, with labels found from the rendering."""
