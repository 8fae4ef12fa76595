# TD3 with behaviour cloning (Fujimoto and Gu 2021).
defaults: [_offline, _self_]
name: td3bc
kind: td3bc
