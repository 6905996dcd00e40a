"""The commands, each with its flags. A command's docstring is its help text, so it is written for users."""
