"""The sums of a window, and the update that is made from them."""
