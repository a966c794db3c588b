"""Systems as settings for the one trainer, with their tests and their submission package."""
