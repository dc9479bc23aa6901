# scBERT: a Performer that predicts masked expression bins over a whole gene panel
workload: expression
data:
  encoding: bins
  min_genes: 200
  valid_fraction: 0.05
model:
  width: 200
  layers: 6
  heads: 10
  head_width: 64
  feed_forward_width: 800
  dropout: 0.0
  activation_checkpointing: true
  redraw_every: 17  # 1,001 forward passes, at 60 to a step
objective:
  warm_restarts: true
train:
  epochs: 100
  batch_size: 5760  # 3 cells, 60 times, on 32 GPUs
  micro_batch_size: 1  # A cell alone is 16,907 positions
  compile: false  # Each cell has its own number of targets
optim:
  name: adam
  lr: 1.0e-4
  min_lr: 1.0e-6
  weight_decay: 0.0
  clip: 100.0
eval:
  every: 200
