"""The algorithms, one file each. A file `name.py` holds a class `NAME`, which `algo.kind: name` selects."""
