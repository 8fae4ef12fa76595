defaults:
  - /preset/ippo/mpe
