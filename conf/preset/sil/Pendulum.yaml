defaults:
  - /preset/a2c/Pendulum
