# A small APC on shipped recordings of Russian speech; about a minute on two cores.
extends: apc
data:
  path: sample:audio/prompts
  length: 100
  valid_fraction: 0.1
model:
  width: 128
  layers: 2
train:
  steps: 450
  batch_size: 16
  group_by_length: false # Most rows of one second are full.
optim:
  lr: 3e-3
  warmup: 0.05
  schedule: cosine
eval:
  every: 75
