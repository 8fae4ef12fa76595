defaults:
  - /preset/ippo/foraging
