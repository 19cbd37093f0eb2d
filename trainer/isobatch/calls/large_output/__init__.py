"""Keeps a linear layer's large output, such as a language model's logits, and its gradient off the device.

`linear.py` makes such an output. It is a `ChunkedTensor` (`tensor.py`), whose values are rows that are stored elsewhere
or computed on demand (`rows.py`), laid out as torch would lay them out (`array.py`). The operators in `rules.py` and
`losses.py` work on a few rows at a time, and any other use joins the rows into a plain tensor.
"""
