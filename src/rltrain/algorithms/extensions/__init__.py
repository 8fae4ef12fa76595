"""Features that several algorithms can take: each adds to the lists in hooks.py, and brings its own keys and state."""
