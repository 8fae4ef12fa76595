defaults:
  - /preset/td3/MountainCarContinuous
