"""Reads and writes tar and zip archives."""
