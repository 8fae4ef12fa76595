id: Swimmer-v5
