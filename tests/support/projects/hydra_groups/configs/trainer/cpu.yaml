_target_: lightning.Trainer
default_root_dir: ${output_dir}
accelerator: cpu
max_epochs: 50
enable_progress_bar: false
