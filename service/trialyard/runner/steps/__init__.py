"""The work of each step. These functions return what they find, and `actions` records it."""
