"""The one trainer. `run.py` is its outline."""
