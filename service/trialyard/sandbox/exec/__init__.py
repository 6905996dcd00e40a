"""Runs commands and scripts inside a sandbox, whichever back end holds it."""
