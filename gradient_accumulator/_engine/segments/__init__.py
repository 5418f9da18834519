"""Exact batch norm at the same cost for any depth: a window runs level by level.

The `reader` lists the network's calls as a `program`, with the help of `opening` where
a layer's own code calls batch norm. `cutting` cuts that list at the batch norm calls.
A `traversal` takes a window through the segments, with the compiled functions of
`passes`. Meanwhile its tensors wait in a `store`, laid out by `space`.
"""
