"""What generates an engine actor's replies: one module per backend."""
