# Behaviour cloning (Pomerleau 1989).
defaults: [_offline, _self_]
name: bc
kind: bc
lr: 1.0e-3
lr_schedule: cosine
validation_share: 0.1  # of the episodes, rounded down. They are not trained on, and give loss/validation
