"""The engine: continuous batching over token ids and latents."""
