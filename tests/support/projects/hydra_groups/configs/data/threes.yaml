defaults: [ones]
batch_size: 16
target: 3.0
