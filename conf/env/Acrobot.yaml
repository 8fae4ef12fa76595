id: Acrobot-v1
