extends: hyenadna
run:
  name: hyenadna
  storage: s3://YOUR-BUCKET/runs
data:
  path: s3://YOUR-BUCKET/data/hg38.fa
cluster:
  device: cuda
  workers: 32
  min_workers: 1
  wait_s: 3600
