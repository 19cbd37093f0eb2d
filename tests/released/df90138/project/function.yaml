name: function
method: grid
metric: {name: last_loss}
parameters:
  lr: {values: [0.01, 0.02]}
