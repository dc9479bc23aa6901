# VQ-APC: APC through a codebook of 512, with s3prl's published settings. Set data.path.
extends: apc
model:
  codes: 512
  temperature: 0.5
