"""The typed Python client of the REST API. It imports only the domain's models."""
