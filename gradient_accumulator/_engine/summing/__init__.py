"""Adds up the gradients of a window's micro-batches: the routes sum and cache."""
