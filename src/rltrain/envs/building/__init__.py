"""Constructs one copy of an env from an `EnvFactory`, wraps it, and works out its spaces."""
