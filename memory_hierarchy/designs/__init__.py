"""Memory designs: how past trajectories are stored, retrieved and added to an agent's prompt."""
