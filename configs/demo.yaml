# A small HyenaDNA on the shipped E. coli genome: about a minute on two cores.
workload: genome
data:
  path: sample:genome/NC_008253.fna.gz
  length: 257
  valid_fraction: 0.04
model:
  architecture: hyenadna
  width: 32
  layers: 2
  filter_width: 32
train:
  steps: 1200
  batch_size: 16
optim:
  name: muon
  lr: 1e-2
  warmup: 0.15
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1.0
eval:
  every: 400
cluster:
  workers: 2
