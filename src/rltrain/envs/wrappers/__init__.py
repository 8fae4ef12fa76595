"""The built-in env wrappers, and the stack of wrappers that a config names."""
