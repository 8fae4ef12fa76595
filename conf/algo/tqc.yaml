# Truncated quantile critics (Kuznetsov et al. 2020).
defaults: [sac, _self_]
name: tqc
kind: tqc
