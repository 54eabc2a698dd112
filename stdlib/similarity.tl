# Compares two representations of the same examples.

# Linear centred kernel alignment (Kornblith et al., 2019). It is 1 if `y` is a rotation and rescaling of `x`, and near 0
# if they are unrelated. They may differ in width. Each row and token is one example, and only those that are eligible
# in both count. It is biased upward unless there are many more examples than features.
def linear_cka(x, y) {
  examples = ["row", "token"]
  zero     = 0 * (norm(x) + norm(y))  # it is ineligible wherever either is
  def centred(v) = v + zero - mean(v + zero, over=examples)
  def alignment(a, b) {
    covariance = dot(rename(centred(a), feature="input"), centred(b), over=examples)
    return sum(covariance ** 2, over=["input", "feature"])
  }
  return alignment(x, y) / sqrt(alignment(x, x)) / sqrt(alignment(y, y))
}
