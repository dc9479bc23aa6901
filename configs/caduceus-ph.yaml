# Caduceus-Ph: the same size, trained on one strand of each row at a time. Set data.path.
extends: caduceus
model:
  architecture: caduceus-ph
objective:
  reverse_complement: true
