defaults:
  - /preset/a2c/MountainCarContinuous
