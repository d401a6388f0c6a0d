"""What the CPU and GPU back ends share: the loop IR as LLVM text, and the way to LLVM."""
