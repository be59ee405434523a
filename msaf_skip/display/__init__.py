"""Plots, previews and sonification of one result."""
