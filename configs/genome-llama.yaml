# A Llama (808,064 parameters) that predicts the next base. Set data.path.
workload: genome
data:
  length: 1024
model:
  architecture: llama
  width: 128
  layers: 4
train:
  steps: 10000
  batch_size: 128
optim:
  name: muon
  lr: 3e-3
  warmup: 0.02
  betas: [0.9, 0.95]
  weight_decay: 0.1
eval:
  max_rows: 16384
