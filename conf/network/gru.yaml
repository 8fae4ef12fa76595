# Embeddings of the observation, the previous action and the agent are mixed, and feed one memory for the actor and
# one for the critic. Any network.encoder can come first.
name: gru
hidden: [96]  # the observation's embedding
activation: relu
agent_embedding: 16
memory:
  cell: gru  # or lstm
  size: 64  # of its state
  action_embedding: 16  # 0 leaves the previous action out
  sequence_length: 16  # the most steps that a gradient flows back; on-policy, the longest that divides algo.horizon
  burn_in: 8  # steps that fill the memory before a replayed sequence
