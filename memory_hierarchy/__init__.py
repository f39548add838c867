"""The IO, cache and bank layers, the read path through them, and the composer."""
