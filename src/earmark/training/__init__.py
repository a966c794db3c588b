"""The one trainer: sources of examples, the loss and the loop."""
