site_name: rltrain
theme: readthedocs
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - How to:
      - Train on my env: how-to/env.md
      - Train on my simulator: how-to/simulator.md
      - Train a player for my game: how-to/games.md
      - Choose an algorithm: how-to/which-algorithm.md
      - Use my network: how-to/network.md
      - Learn from sets and graphs: how-to/entities.md
      - Tune the optimiser, and freeze layers: how-to/fine-tune.md
      - Train from a camera: how-to/pixels.md
      - Use a symmetry of my task: how-to/symmetry.md
      - Write my algorithm: how-to/algorithm.md
      - Use callbacks and Python: how-to/python.md
      - Measure success, and add a curriculum: how-to/curricula.md
      - Compare with the controller that I have: how-to/compare.md
      - Improve on my controller, within a limit: how-to/improve.md
      - Distil a privileged teacher: how-to/distill.md
      - Learn from your own logs: how-to/logs.md
      - Tune and compare: how-to/tuning.md
      - Use a GPU, and go faster: how-to/gpu.md
      - Run on a cluster: how-to/cluster.md
      - Evaluate and deploy: how-to/deploy.md
      - Fix a run that does not learn: how-to/not-learning.md
      - Come from Stable-Baselines3: how-to/from-sb3.md
  - Reference:
      - Commands: reference/commands.md
      - Keys: reference/keys.md
      - Logged numbers: reference/logs.md
      - Python: reference/python.md
      - Configuration: reference/configuration.md
      - Envs: reference/envs.md
      - Algorithms: reference/algorithms.md
      - Constraints: reference/constraints.md
      - Games: reference/games.md
      - Runs: reference/runs.md
  - Explanation:
      - Exact resume: explanation/resume.md
      - Architecture: explanation/architecture.md
      - Results: explanation/results.md
