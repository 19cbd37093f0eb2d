"""Ready recipes: `build(config) -> (module, data)`."""
