extends: demo
run:
  name: demo
  storage: s3://YOUR-BUCKET/runs
# data:
#   path: s3://YOUR-BUCKET/data/genome.fa
cluster:
  workers: 8
  min_workers: 4
