"""From YAML and overrides to checked, plain settings."""
