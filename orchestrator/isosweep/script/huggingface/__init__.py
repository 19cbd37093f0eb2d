"""Makes a program that trains with Hugging Face's `Trainer` a full trial, under `training.replace_trainer`."""
