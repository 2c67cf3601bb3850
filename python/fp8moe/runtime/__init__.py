"""The binary and the machine: op schemas, what the GPU is, whether the build serves it, and argument checks."""
