defaults:
  - /preset/sac/FetchReach
