"""The ops on matrices, whose dimensions are "input" and "feature". Any other dimension holds several matrices."""
