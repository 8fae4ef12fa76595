# Mnih et al. 2015.
name: nature_cnn
encoder: nature_cnn
