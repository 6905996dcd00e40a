"""Removes secrets from what is stored."""
