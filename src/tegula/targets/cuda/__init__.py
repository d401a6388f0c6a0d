"""NVIDIA GPUs: the loop IR's kernels become PTX. Nothing launches them yet."""
