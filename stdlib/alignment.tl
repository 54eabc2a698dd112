# Tests of whether a place holds a variable of a causal model. `base` and `source` are prompts that pair by row.
# `expected` is the causal model's answer to the base prompt when the variable takes its value from the source.

# The model on `base`, with `site` as it is on `source`. The site may have a featurizer. Gives a run.
def interchange(base, source, site) = run(base) { site <- run(source).site }

# The fraction of rows on which `interchange` gives the expected answer.
def interchange_accuracy(base, source, expected, site) = mean(match(interchange(base, source, site), expected))

# Distributed alignment search: the `k` directions at `site` whose interchange best gives the expected answers.
def das(base, source, expected, site, k, epochs=10, pairs=16, lr=0.01, seed=0) {
  space = subspace(k, seed=seed)
  loss  = cross_entropy(interchange(base, source, site via space), expected)
  return fit(space, minimize=loss, epochs=epochs, pairs=pairs, lr=lr, seed=seed)
}

# Differential binary masking: a gate over the features or heads of `site`. `penalty` weighs the fraction that it keeps.
def dbm(base, source, expected, site, penalty, over="feature", epochs=10, pairs=16, lr=0.1, anneal=(1.0, 0.1), seed=0) {
  kept = gate(over=over)
  loss = mean(cross_entropy(interchange(base, source, site via kept), expected))
  size = mean(kept.mask, over=["head", "kv_head", "feature"])
  return fit(kept, minimize=loss + penalty * size, epochs=epochs, pairs=pairs, lr=lr, anneal=anneal, seed=seed)
}
