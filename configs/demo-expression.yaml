# A small BERT on the ranked genes of 700 human blood cells, in about a minute
workload: expression
data:
  path: sample:expression/pbmc68k_counts.h5ad
  encoding: ranks
  length: 128
  min_genes: 100
  valid_fraction: 0.2
model:
  width: 32
  layers: 2
  heads: 2
  feed_forward_width: 64
  dropout: 0.0
train:
  steps: 2000
  batch_size: 16
optim:
  lr: 5.0e-3
  betas: [0.9, 0.98]
  warmup: 20
eval:
  every: 250
