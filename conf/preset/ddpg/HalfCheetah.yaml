defaults:
  - /preset/td3/HalfCheetah
