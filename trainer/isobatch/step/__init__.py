"""The parts of one step: running a micro-batch, undoing it, and combining results across micro-batches and ranks."""
