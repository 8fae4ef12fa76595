# Two 3 × 3 convolutions, for a small grid.
name: small_cnn
encoder: small_cnn
