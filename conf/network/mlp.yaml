# Images are flattened.
name: mlp
encoder: mlp
