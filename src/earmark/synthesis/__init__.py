"""Scenes with known labels, mixed from a bank of clips."""
