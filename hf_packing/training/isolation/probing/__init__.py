"""Finding out what a model needs, by running it."""
