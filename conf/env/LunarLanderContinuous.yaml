id: LunarLanderContinuous-v3
