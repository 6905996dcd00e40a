"""Reads tasks and datasets in Harbor's format."""
