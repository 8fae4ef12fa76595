# A CNN for images, else an MLP. The keys of every network are in train.yaml.
name: auto
