"""Benchmarks, their versions, skills, and agents' code."""
