"""Data sets in MSAF's layout, and their references."""
