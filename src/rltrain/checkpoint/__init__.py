"""How state is stored: the checkpoint files, their encoding, and the attributes of users' objects."""
