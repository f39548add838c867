"""Starts the actors of a hive, and routes work to them."""
