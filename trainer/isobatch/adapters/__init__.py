"""Joins the core to training frameworks. Each adapter is a package of its own."""
