# A CNN for images, and an MLP for anything else.
name: auto
