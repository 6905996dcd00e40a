"""The code of a Python agent: its modules and its requirements. They are read, and never run."""
