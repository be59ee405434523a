"""The detectors. `registry` lists them."""
