# APC on log-mel features, with s3prl's published settings. Set data.path.
workload: audio
data:
  length: 1500
model:
  width: 512
  layers: 3
  dropout: 0.1
objective:
  frames_ahead: 5
train:
  epochs: 100
  batch_size: 32
  group_by_length: true
  compile: false # Each batch has its own length, and a GRU gains nothing.
optim:
  name: adam
  lr: 1e-4
  weight_decay: 0
  clip: 5
  warmup: 0
  schedule: constant
