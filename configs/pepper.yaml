# PEPPER r0.7's variant model (8,730,655 parameters), with its guide's settings. Set data.path.
workload: pileup
model:
  width: 256
  linear_width: 512
objective:
  class_weights: [0.3, 1.0, 1.0]
train:
  steps: 10000000 # 1,000 rounds of 10,000.
  batch_size: 128
  compile: false # The LSTMs are already one kernel each.
optim:
  name: adam
  lr: 1e-3
  weight_decay: 1e-5
  clip: null
  warmup: 0
  schedule: constant
eval:
  every: 10000
