"""Walks users' objects, to save, restore, checksum and merge what they hold."""
