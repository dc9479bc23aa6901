# The same transformer, seeing both ways, that predicts masked bases. Set data.path.
extends: genome-llama
model:
  architecture: encoder
objective:
  reverse_complement: true
