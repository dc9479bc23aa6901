extends: demo
run:
  name: trial
train:
  steps: 200
