"""The chunked head: a loss on logits that never exist whole.

The network runs once, and its head gives a deferred tensor in the place of the logits.
The loss and the metrics are then traced. They reduce the logits to *reads* `v`, such as
each position's cross-entropy, and all that they do after that is narrow. So with `h` as
the head's inputs and `W` as its weights, a micro-batch comes to this loop:

    for chunk in chunks(positions that count):
        v[chunk] = read(head(h[chunk], W))
        dh[chunk], dW = gradient(loss(v), (h[chunk], W))
        sums[W] += dW
    push dh back through the network

That takes one pass through the head if the loss is *separable*: a weighted sum of terms
that each depend on one position. Any other loss gets all of `v` from a pass ahead.
"""
