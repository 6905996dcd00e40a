"""The files that come out of a sandbox."""
