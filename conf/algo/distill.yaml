# Policy distillation from a teacher, with the student acting (Ross et al. 2011).
defaults: [_on_policy, _self_]
name: distill
kind: distill
