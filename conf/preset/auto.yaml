# Takes the preset for the env's name or family, along the algorithm's ancestry. If there is none, it acts as preset=none.
