"""An Arrow table and a plan to an Arrow table."""
