defaults:
  - /preset/sac/goals
