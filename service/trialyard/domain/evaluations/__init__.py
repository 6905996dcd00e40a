"""Evaluations, and the views and comparisons that are made of them."""
