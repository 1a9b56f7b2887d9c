"""The neural tangent kernel, and where its prediction of training breaks."""
