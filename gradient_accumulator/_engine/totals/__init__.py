"""The route totals: a loss that meets other samples only in sums, with no output kept.

Such a loss is `F(R)`, where each entry of `R` is a sum over the samples, and `F` is any
function of those few numbers. Its gradient is `dF/dR` times that of `R`, and the latter
adds up over micro-batches. So each micro-batch runs the user's own operations, but has

    R + (R_own - stop_gradient(R_own)) / share

in the place of its own part `R_own`. That has the window's value, and the gradient of
the micro-batch's part. `share` is the weight with which the sums will count it.

The totals of the data come first, in a sweep that runs no network. If `F` is linear in
the others, `dF/dR` doesn't depend on them, and `R_own / share` will do. Otherwise one
forward sweep finds them. The metrics run once, on the totals, when the window ends.
"""
