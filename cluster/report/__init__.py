"""One-file HTML reports of runs and studies."""
