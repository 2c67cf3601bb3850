"""The Triton kernels. Only `variants` and `arguments` can be imported without Triton."""
