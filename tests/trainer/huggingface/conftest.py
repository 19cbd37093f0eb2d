"""Leaves these tests out of an environment without Hugging Face's libraries, such as that of the lowest versions."""

from importlib.util import find_spec

collect_ignore_glob = [] if all(map(find_spec, ("transformers", "accelerate", "peft", "trl"))) else ["test_*.py"]
