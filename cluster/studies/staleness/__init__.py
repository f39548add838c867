"""What each consistency level serves while the bank changes, and what that costs in accuracy."""
