"""Where the engine meets Lightning: its strategies, loaders and callbacks."""
