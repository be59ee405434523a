"""Benchmarking: running systems on a data set, scoring them and writing the table."""
