extends: demo
run:
  name: demo
# data:
#   path: /mnt/orchestra/data/genome.fa
cluster:
  workers: 8
  min_workers: 4
