"""Settles and checks the settings of a run, before anything is built."""
