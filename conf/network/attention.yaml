# Attention between the rows of a table, the elements of a Sequence or the nodes of a Graph.
name: attention
encoder: attention
