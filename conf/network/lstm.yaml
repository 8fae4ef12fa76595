defaults: [gru, _self_]
name: lstm
memory:
  cell: lstm
