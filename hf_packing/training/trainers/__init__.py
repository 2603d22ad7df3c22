"""What a prepared trainer does, and how our data prepares one."""
