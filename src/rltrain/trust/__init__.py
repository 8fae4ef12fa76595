"""Keeps other people's runs from calling code, and keeps secrets out of files and messages."""
