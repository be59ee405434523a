"""Analyses of how listeners skip. The entry point is `analyse.analyse_behavior`."""
