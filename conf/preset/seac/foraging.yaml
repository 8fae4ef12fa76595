defaults:
  - /preset/snac/foraging
