"""Published models by name: what they are, and their way from the authors into the cache."""
