# A small HuBERT that finishes anywhere: up to ten trials in a few minutes on two CPU cores.
#
#   sweep launch sweeps/hubert.yaml --agents 2
#   sweep launch sweeps/hubert.yaml --agents 2 --set data.root=/path/to/wav-or-flac-files
#
# To scale it up to the paper's Base model, delete the last group of parameters (the defaults are the paper's), and set:
#
#   model.size: {value: base}
#   data.root: {value: "${envvar:LIBRISPEECH}"}  # read on each agent, so that the path may differ between machines
#   notional_batch: {value: 2800}
#   budget: {units: 7e6}  # under training: 1% of the paper's 250,000 updates of 2800 s
#
# hubert-base.yaml, among isosweep's own sweeps, is that sweep in full.
# Nothing here names a GPU or a micro-batch: each agent measures what fits, and accumulates the rest.
name: hubert
recipe: hubert
method: freeze_thaw  # pauses the trials that fall behind, and takes them up again if they may still win
metric: {name: val_loss, goal: minimize}
run_cap: 10
limits: {full_trials: 6}  # all trials together see the data of six whole ones at most
seed: 0

parameters:
  notional_batch: {distribution: q_log_uniform_values, min: 16, max: 64, q: 4}  # seconds of audio per update
  lr: {distribution: log_uniform_values, min: 5e-4, max: 8e-3}
  data.root: {value: null}  # a folder of WAV or FLAC files; null generates a synthetic corpus

  # An easier and cheaper task than the paper's, so that two layers learn it from minutes of audio.
  data.clusters: {value: 50}
  data.max_seconds: {value: 8}
  mask.prob: {value: 0.5}
  mask.length: {value: 5}
  loss.unmasked_weight: {value: 1}  # also train on unmasked frames; val_loss is still over masked ones
  model.attention_dropout: {value: 0}
  model.layer_drop: {value: 0}

training:
  budget: {units: 3200}  # seconds of audio that each trial trains on
  validations: 6
