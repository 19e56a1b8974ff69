"""Decodes the LLVM IR of AMD kernels, as the compiler prints it: typed SSA, one instruction to a line."""
