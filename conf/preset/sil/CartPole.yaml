defaults:
  - /preset/a2c/CartPole
