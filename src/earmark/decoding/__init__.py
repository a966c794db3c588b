"""From frame scores to events, on a stream or on stored scores alike."""
