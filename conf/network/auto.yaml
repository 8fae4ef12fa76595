# A CNN for images, attention for sets of entities, and an MLP for anything else.
name: auto
