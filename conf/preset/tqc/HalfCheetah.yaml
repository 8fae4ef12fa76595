defaults:
  - /preset/sac/HalfCheetah
