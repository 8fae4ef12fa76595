"""The command line."""

# A command line that begins with none of these trains a run.
COMMANDS = ("resume", "eval", "export", "report", "status", "check", "list")
