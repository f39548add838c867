"""Loads the frozen model, its tokenizer and the embedder."""
