"""The archives and samples of the Gateway protocol."""
