"""The examples and the loss of each training stage."""
