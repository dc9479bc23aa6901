# HyenaDNA tiny (436,096 parameters) on rows of 1,024 bases, as published. Set data.path.
workload: genome
data:
  length: 1024
model:
  architecture: hyenadna
  width: 128
  layers: 2
  dropout: 0.1
train:
  steps: 13300 # The paper's 100 epochs over one row from each of hg38's 34,021 intervals.
  batch_size: 256
optim:
  lr: 6e-4
  min_lr: 6e-5
  warmup: 0.01
  warmup_lr: 1e-6
  betas: [0.9, 0.999]
  weight_decay: 0.1
  clip: 1.0
eval:
  max_rows: 16384
