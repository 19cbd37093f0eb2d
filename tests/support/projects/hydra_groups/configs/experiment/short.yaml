# @package _global_
defaults:
  - override /data: threes
model:
  optimizer:
    lr: 0.005
trainer:
  max_epochs: 2
