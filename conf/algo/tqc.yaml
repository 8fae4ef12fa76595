# Truncated quantile critics (Kuznetsov et al. 2020). The paper has num_critics 5 and critic_hidden [512, 512, 512].
defaults: [sac, _self_]
name: tqc
kind: tqc
num_critics: 2  # targets take the most pessimistic view of them
critic_hidden: null  # the critics' own layer widths; null is network.hidden
quantiles: 25  # of each critic
dropped_quantiles: 2  # for each critic, from the top of all their atoms together. More is more pessimistic
