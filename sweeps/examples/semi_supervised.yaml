# Noisy tones, unless data.root is a folder of files named CLASS_anything.wav, as in the Free Spoken Digit Dataset.
# From the repository's root:
#
#   sweep launch sweeps/examples/semi_supervised.yaml --agents 2 --set data.root=/path/to/digits
recipe: sweeps.examples.semi_supervised:build
method: freeze_thaw
metric: {name: val_f1, goal: maximize}
limits: {full_trials: 6}
parameters:
  notional_batch: {values: [24, 48, 96]}
  lr: {distribution: log_uniform_values, min: 1e-3, max: 1e-2}
  consistency: {distribution: log_uniform_values, min: 1, max: 30}
  labelled_share: {value: 0.25}
  data.root: {value: null}
training:
  budget: {units: 12000}
  validations: 4
