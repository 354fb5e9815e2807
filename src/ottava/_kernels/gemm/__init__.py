"""The GEMM kernels. Each computes `a @ b.T` and hands its tiles to the shared epilogue."""
