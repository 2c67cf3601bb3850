"""The operand of the W8A16 and W4A16 kernels, which sm80 and sm90 share."""
