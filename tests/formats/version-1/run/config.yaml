workload: tests.formats.test_formats:Frozen
run:
  storage: /tmp/storage
  name: run
  seed: 0
  time_limit: null
  init_from: null
  init_partial: false
data:
  path: null
  length: null
  valid_path: null
  valid_fraction: 0.05
train:
  steps: 3
  epochs: null
  batch_size: 4
  micro_batch_size: auto
  precision: auto
  compile: auto
  deterministic: false
optim:
  name: adamw
  lr: 0.001
  min_lr: 0.0005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  clip: 1.0
  warmup: 0.05
  warmup_lr: 0.0
  schedule: cosine
  decay_steps: 3
  skip_spikes: false
eval:
  every: 1000
  max_rows: null
checkpoint:
  every: null
  every_s: null
  keep: 3
cluster:
  address: none
  workers: null
  min_workers: null
  device: auto
  max_restarts: 5
  stall_timeout_s: 300.0
  wait_s: null
  scratch_dir: null
log:
  every: 1
