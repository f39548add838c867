"""The composer, which turns recalled runs into latents for a role."""
