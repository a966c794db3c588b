"""From audio to scores and events: the model folder, windows and stitching, and batches."""
