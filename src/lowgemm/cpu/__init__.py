"""The CPU backend: kernels generated as LLVM IR, and the runtime that runs them."""
