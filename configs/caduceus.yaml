# Caduceus-PS (1,934,592 parameters) on rows of 1,024 bases, as published. Set data.path.
workload: genome
data:
  length: 1024
model:
  architecture: caduceus-ps
  width: 256
  layers: 4
train:
  steps: 10000
  batch_size: 1024
optim:
  lr: 8e-3
  min_lr: 1e-4
  warmup: 0.1
  warmup_lr: 1e-6
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1.0
eval:
  max_rows: 16384
