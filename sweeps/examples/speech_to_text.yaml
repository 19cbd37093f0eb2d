# wav2vec2 with BERT. It needs transformers (`pip install '.[examples]'`), and downloads both models on first use.
# From the repository's root:
#
#   sweep probe sweeps/examples/speech_to_text.yaml --memory-limit 8GiB
#   sweep train sweeps/examples/speech_to_text.yaml --set tiny=true --set lr=3e-3
recipe: sweeps.examples.speech_to_text:build
method: freeze_thaw
metric: {name: val_loss, goal: minimize}
limits: {full_trials: 6}
parameters:
  notional_batch: {values: [16, 32, 64]}
  lr: {distribution: log_uniform_values, min: 1e-5, max: 3e-4}
  encoder: {value: facebook/wav2vec2-base-960h}
  decoder: {value: google-bert/bert-base-uncased}
  tiny: {value: false}     # true: a few thousand random weights instead
  manifest: {value: null}  # a UTF-8 file of `audio file<TAB>transcript` lines; null generates tunes

  # The remedies for a model that does not fit. Each changes the result, so it is the sweep's choice, not a machine's.
  optimizer: {value: adamw}               # adafactor, or adamw8bit (needs bitsandbytes)
  freeze_feature_encoder: {value: false}
  max_seconds: {value: 10}                # shorter inputs
training:
  precision: 32-true                      # lower precision: bf16-mixed
  budget: {units: 1024}
  validations: 4
