# Behaviour cloning (Pomerleau 1989).
defaults: [_offline, _self_]
name: bc
kind: bc
