"""Fetches tasks. The command does it, so that the daemon needs no credentials and follows no URL."""
