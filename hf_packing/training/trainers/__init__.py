"""What `prepare` does to a trainer."""
