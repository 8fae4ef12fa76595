# FlashSAC (Holiday Robotics 2026).
defaults: [_off_policy, _self_]
name: flashsac
kind: flashsac
