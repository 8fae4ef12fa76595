space:
  algo.lr: tag(log,interval(1e-4,3e-3))
  algo.gamma: choice(0.95,0.98,0.99,0.995)
  algo.tau: tag(log,interval(0.002,0.05))
  algo.alpha: tag(log,interval(0.02,1.0))
  algo.batch_size: choice(128,256,512)
  algo.n_step: choice(1,3)
