"""Reads and writes Minari datasets."""
