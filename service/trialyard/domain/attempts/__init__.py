"""The record of an attempt, and the rules that turn it into a score."""
