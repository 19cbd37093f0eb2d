_target_: parts.Model
optimizer:
  _target_: torch.optim.SGD
  _partial_: true
  lr: 0.1
