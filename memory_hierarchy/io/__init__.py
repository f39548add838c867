"""The IO layer: task files, histories and embeddings."""
