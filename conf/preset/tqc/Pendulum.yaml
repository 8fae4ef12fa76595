defaults:
  - /preset/sac/Pendulum
