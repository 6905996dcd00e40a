"""Benchmarks, their versions, and skills."""
