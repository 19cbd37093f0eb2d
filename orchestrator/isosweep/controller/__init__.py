"""The controller: the only writer of the studies, and the HTTP API in front of it."""
