"""G-Memory (arXiv 2506.07398): graphs of interactions, queries and insights."""
