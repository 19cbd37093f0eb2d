defaults:
  - _self_
  - data: ones
  - model: one_weight
  - trainer: cpu
  - experiment: null
output_dir: ${hydra:runtime.output_dir}
