"""Extends Hydra's composer with presets, env families and clearer errors."""
