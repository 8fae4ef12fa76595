"""Steps the envs with a policy, and gathers the steps into rollouts."""
