# The model's width is swept, so under a memory limit each trial's probe finds another micro-batch.
# From the repository's root:
#
#   sweep launch sweeps/examples/seq2seq.yaml
#   sweep agent --memory-limit 24MiB
recipe: sweeps.examples.seq2seq:build
method: freeze_thaw
metric: {name: val_loss, goal: minimize}
limits: {full_trials: 8}
parameters:
  notional_batch: {distribution: q_log_uniform_values, min: 32, max: 256, q: 8}
  lr: {distribution: log_uniform_values, min: 1e-3, max: 2e-2}  # at the reference batch
  width: {values: [32, 64, 128]}
training:
  budget: {units: 8192}
  validations: 4
  lr_scaling: {rule: sqrt, reference_batch: 64}
