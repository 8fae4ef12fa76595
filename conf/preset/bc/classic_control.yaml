total_steps: 10_000
