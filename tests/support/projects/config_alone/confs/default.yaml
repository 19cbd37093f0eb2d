target: 3.0
training:
  batch_size_val: 64
  batch_size: 16
  n_epochs_warmup: 1
  n_epochs: 2
opt:
  lr: 0.005
