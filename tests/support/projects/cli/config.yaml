seed_everything: 3
trainer:
  max_epochs: 4
  logger: false
  enable_progress_bar: false
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val_loss, patience: 10}
data:
  batch_size: 256
