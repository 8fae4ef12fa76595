"""Upgrades what earlier releases stored. No code outside this package depends on an old format."""
