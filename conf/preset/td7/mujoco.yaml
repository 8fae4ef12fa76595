defaults:
  - override /wrappers: none
