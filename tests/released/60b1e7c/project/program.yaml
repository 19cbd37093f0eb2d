name: program
program: drift.py
method: grid
metric: {name: loss}
parameters:
  copy: {values: [1, 2]}
