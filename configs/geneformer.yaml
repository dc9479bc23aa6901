# Geneformer V1: BERT that predicts masked genes in a cell's rank order
workload: expression
data:
  encoding: ranks
  length: 2048
model:
  width: 256
  layers: 6
  heads: 4
  feed_forward_width: 512
  dropout: 0.02
train:
  epochs: 3
  batch_size: 144  # 12 cells on 12 GPUs
  compile: false  # Each batch has its own length
optim:
  name: adamw
  lr: 1.0e-3
  weight_decay: 0.001
  warmup: 0.02  # The published 10,000 steps of about 570,000
  schedule: linear
  min_lr: 0
  clip: 1.0
eval:
  every: 10000
