"""Forwards final evaluations to a Gateway host."""
