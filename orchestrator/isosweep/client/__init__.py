"""These clients call a controller over HTTP, as an agent or as a command."""
