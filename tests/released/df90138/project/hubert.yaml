name: hubert
recipe: hubert
method: grid
metric: {name: val_loss}
parameters:
  notional_batch: {value: 1}
  lr: {value: 0.01}
  # The labels are given, since k-means may find others on another processor.
  data.manifest: {value: audio/train.tsv}
  mask.length: {value: 3}
  model.width: {value: 8}
  model.layers: {value: 1}
  model.final_width: {value: 4}
training:
  budget: {updates: 12}
  validations: 2
  trainer: {callbacks: [progress.Progress]}
