defaults:
  - /preset/vdn/mpe
