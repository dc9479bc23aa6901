extends: demo
run:
  name: demo
