"""Exact batch norm and `remat`, which both run a network in segments.

The `reader` lists the network's calls as a `program`, with the help of `opening` where
a layer's own code must be taken apart. `cutting` cuts that list into segments.

For exact batch norm, a window runs level by level, at the same cost for any depth.
A `traversal` takes it through the segments, with the compiled functions of `passes`.
Meanwhile its tensors wait in a `store`, laid out by `space`.

For `remat`, no window waits. A `chain` runs each segment as a `checkpoint`.
"""
