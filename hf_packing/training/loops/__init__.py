"""For a training loop of the user's own: ``StepLoader`` and ``even_steps``."""
