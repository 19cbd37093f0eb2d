name: recipe
recipe: drift:build
method: grid
metric: {name: loss}
parameters:
  copy: {values: [1, 2]}
training: {budget: {updates: 12}, validations: 3}
