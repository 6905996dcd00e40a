"""Turns a job request into a pinned job that can be stored, or says why it cannot run."""
