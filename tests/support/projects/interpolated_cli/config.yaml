seed_everything: 7
base_rate: 0.005
model:
  class_path: parts.Model
data:
  class_path: parts.Data
  init_args:
    batch_size: 16
optimizer:
  class_path: torch.optim.SGD
  init_args:
    lr: ${base_rate}
trainer:
  max_epochs: 2
  enable_progress_bar: false
