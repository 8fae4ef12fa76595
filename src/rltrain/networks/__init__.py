"""Networks. Their tensors are shaped [..., agents, features]."""
