"""The work of each step. These functions return what they find, and never write the attempt's record."""
