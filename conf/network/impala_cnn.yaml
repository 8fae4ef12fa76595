# Espeholt et al. 2018.
name: impala_cnn
encoder: impala_cnn
hidden: [256]
