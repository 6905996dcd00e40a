"""Parsers for JSON, YAML and Dockerfiles that the other formats share."""
