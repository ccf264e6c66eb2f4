"""The CUDA kernel. Python reaches it to find GPUs and to compile ahead."""
