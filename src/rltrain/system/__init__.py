"""The process's surroundings: the machine, signals, the terminal, imports and exit codes."""
