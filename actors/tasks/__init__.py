"""Tasks and the environments that score them."""
