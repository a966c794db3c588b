"""Several annotators' labels: how far they agree, how good each is, and ways to combine them."""
