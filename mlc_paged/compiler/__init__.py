"""Turns a checkpoint into an artifact."""
