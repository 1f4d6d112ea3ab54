"""Native code for this machine, through LLVM."""
