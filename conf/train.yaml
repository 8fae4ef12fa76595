# The choices of a run that names none. The keys and their defaults are in src/rltrain/config/settings.py.
defaults:
  - _self_
  - algo: ppo
  - env: CartPole
  - network: auto
  - wrappers: auto
  - preset: auto
  - search: none
