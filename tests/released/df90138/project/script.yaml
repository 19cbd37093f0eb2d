name: script
program: noisy.py
method: freeze_thaw
metric: {name: loss}
run_cap: 2
parameters:
  lr: {values: [0.0001, 0.02, 0.03]}
training: {replace_trainer: true}
