# Geneformer V2 (104M with its 20,271 genes): longer rows between <cls> and <eos>. Set data.path.
extends: geneformer
data:
  length: 4096
  end_tokens: true
model:
  width: 768
  layers: 12
  heads: 12
  feed_forward_width: 3072
  dropout: 0.1
optim:
  lr: 2.0e-4 # V2's own is not published with its weights.
