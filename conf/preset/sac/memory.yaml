defaults:
  - /preset/td3/memory
  - _self_
algo:
  alpha: 0.2
