"""Makes several ranks look like one device to a script's own code, between the steps. See `Trainer.hide_ranks`.

Every rank runs the script's hooks as a copy of that one device: with the whole batch, all that the steps have
collected, and the metrics of all rows. So nothing is left to gather. Lightning and this package see the real ranks.
"""
