id: BipedalWalker-v3
