defaults:
  - /preset/ppo/Pendulum
