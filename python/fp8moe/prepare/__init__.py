"""From a problem to packed tensors: select a back end, check it, validate the weights, and pack."""
