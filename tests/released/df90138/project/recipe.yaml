name: recipe
recipe: noisy:build
method: freeze_thaw
metric: {name: loss}
run_cap: 2
parameters:
  lr: {values: [0.02, 0.03]}
training:
  budget: {updates: 12}
  validations: 6
  max_micro_batch: 4
  trainer: {gradient_clip_val: 1.0}
