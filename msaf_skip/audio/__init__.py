"""From files and samples to features."""
