"""Reads a task's Compose file."""
