space:
  algo.lr: tag(log,interval(5e-5,5e-3))
  algo.gamma: choice(0.95,0.98,0.99,0.995)
  algo.target_every: tag(log,int(interval(100,10000)))
  algo.epsilon_span: interval(0.05,0.5)
  algo.epsilon_final: interval(0.0,0.1)
  algo.batch_size: choice(32,64,128,256)
  algo.n_step: choice(1,3,5)
