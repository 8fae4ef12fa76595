# Parallelised Q-network (Gallici et al. 2025): no replay and no target network.
name: pqn
kind: pqn
