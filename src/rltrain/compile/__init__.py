"""Compiles losses and acting into machine code, and falls back to eager code where that fails."""
