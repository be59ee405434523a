"""The HTML report, and the tables and plots of lost listeners."""
