"""The Triton source of the grouped GEMM. Importing its modules imports Triton, which is slow."""
