# wav2vec 2.0 base (95,044,608 parameters) on raw 16 kHz audio. Set data.path.
workload: audio
data:
  features: waveform
  length: 250000 # Samples: 15.6 seconds.
model:
  architecture: wav2vec2
  width: 768
  layers: 12
  dropout: 0.0 # As in the large model. The published base has 0.1.
train:
  steps: 400000
  batch_size: 448 # About the published 5,600 seconds, at LibriSpeech's lengths.
  group_by_length: true
  compile: false # Each batch has its own lengths.
optim:
  lr: 5e-4
  min_lr: 0
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 0.01
  warmup: 0.08
  schedule: linear
eval:
  max_rows: 4096
