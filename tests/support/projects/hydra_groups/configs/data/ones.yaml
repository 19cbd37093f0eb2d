_target_: parts.Data
batch_size: 8
target: 1.0
