defaults:
  - /preset/td3/Pendulum
