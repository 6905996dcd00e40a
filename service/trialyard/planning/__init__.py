"""Turns a request into a job that can be stored, or says why not."""
