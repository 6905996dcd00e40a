"""Moves files between sandboxes and the store, without trusting the links among them."""
