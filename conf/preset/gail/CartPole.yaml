defaults:
  - /preset/ppo/CartPole
