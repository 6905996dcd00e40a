"""Tasks, and the benchmark versions that hold them."""
