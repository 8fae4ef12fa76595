"""The operating system: the machine's limits, signals, the terminal, exit codes and users' imports."""
