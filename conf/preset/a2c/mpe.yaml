defaults:
  - /preset/snac/mpe
