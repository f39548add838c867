"""Drives training: what to train on, when to publish, and which composer to end on."""
