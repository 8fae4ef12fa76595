total_steps: 20_000
