"""What the engine knows of a model's step, and what one pass through it gives."""
