"""What the benchmarks share."""

import logging
import warnings

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUIET = {
    "accelerator": DEVICE,
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def begin():
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero", "isobatch"):
        logging.getLogger(name).setLevel(logging.ERROR)
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {where}")
