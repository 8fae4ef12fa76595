"""Reads and writes Minari datasets, and reads files of arrays."""
