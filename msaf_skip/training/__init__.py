"""Targets, weak labels and the one training loop."""
