"""Wide tensors, such as logits, that a pass describes and does not compute."""
