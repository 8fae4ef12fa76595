"""The command line."""

# Anything else is a request to train.
COMMANDS = ("resume", "eval", "export", "report", "status", "check", "list")
