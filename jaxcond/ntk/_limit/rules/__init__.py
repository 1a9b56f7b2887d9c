"""The formulas that carry both kernels through one operation."""
