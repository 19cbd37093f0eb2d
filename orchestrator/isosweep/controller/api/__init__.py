"""The HTTP API. Agents only dial out, and wait for work in long polls."""
