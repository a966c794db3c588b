"""Label and score files, one module a format."""
