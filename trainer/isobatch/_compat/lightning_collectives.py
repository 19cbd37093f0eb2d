"""Names the private functions of Lightning that stand between a strategy's collectives and `torch.distributed`."""

LIGHTNING_COLLECTIVE_HELPERS = frozenset({"_all_gather_ddp_if_available", "_sync_ddp_if_available", "_sync_ddp"})
