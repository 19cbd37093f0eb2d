"""torchaudio's HuBERT weights, run fast, and so that a row depends on no other row and on no padding."""
