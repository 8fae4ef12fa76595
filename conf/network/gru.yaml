# The embeddings of the observation, the previous action and the agent's ID are mixed. They feed one recurrent layer for
# the actor and one for the critic. Any network.encoder can come first.
name: gru
hidden: [96]  # the observation's embedding
activation: relu
agent_embedding: 16
memory:
  cell: gru
