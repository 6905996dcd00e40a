"""Files final evaluations on a Gateway host."""
