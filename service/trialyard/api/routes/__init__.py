"""The routes under /v1, in one module for each resource."""
