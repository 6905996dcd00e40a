"""What the commands that look after an installation do."""
