"""Decides which trial runs next (`policies`), with which parameters (`samplers`), and which stops (`pruners`)."""
