"""Evaluations and their samples."""
