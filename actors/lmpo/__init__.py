"""The warm start and LMPO."""
