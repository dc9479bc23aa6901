extends: hyenadna
run:
  name: hyenadna
data:
  path: /mnt/orchestra/data/hg38.fa
cluster:
  device: cuda
