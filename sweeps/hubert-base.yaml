# HuBERT Base on LibriSpeech, with the paper's settings, around its batch (2,800 s) and learning rate (5e-4).
#
#   export LIBRISPEECH=/path/to/LibriSpeech                        # on each machine
#   sweep prepare sweeps/hubert-base.yaml --download train-960    # the download is 60 GB; leave it out if you have it
#   sweep launch sweeps/hubert-base.yaml --agents 1
#
# The paper's run is 250,000 updates of 2,800 s, and took about 760 GPU-hours. Each trial here sees 1% of that audio,
# so eight whole trials' data costs 8% of one run. docs/hubert.md shows how to train the winner in full.
name: hubert-base
recipe: hubert
method: freeze_thaw
metric: {name: val_loss, goal: minimize}
limits: {full_trials: 8}
seed: 0

parameters:
  notional_batch: {distribution: q_log_uniform_values, min: 1400, max: 5600, q: 100}  # seconds of audio per update
  lr: {distribution: log_uniform_values, min: 1.25e-4, max: 2e-3}
  model.size: {value: base}  # or large, or xlarge
  data.root: {value: "${envvar:LIBRISPEECH}"}
  data.validation_fraction: {value: 0.01}
  data.min_seconds: {value: 2}
  data.workers: {value: 2}

training:
  budget: {units: 7e6}  # seconds of audio per trial, whatever its batch
  validations: 6
  precision: 32-true  # bf16-mixed is faster on a GPU that has it, and the paper used 16-mixed
