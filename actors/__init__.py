"""Thin Ray actors, and the plain logic inside them."""
