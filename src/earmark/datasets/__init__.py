"""Public data sets: downloading them, and checking a copy."""
