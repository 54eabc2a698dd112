# Steering: change what a model says by editing its activations.

# The mean of `site` over the rows and tokens of one run, minus that of another. Gives a vector.
def difference_of_means(positive, negative, site) = (
  mean(positive.site, over=["row", "token"]) - mean(negative.site, over=["row", "token"])
)

# `r` again, with `strength` times `direction` added at `site`.
def steer(r, site, direction, strength=1) = run(r) { site <- it + strength * direction }

# `r` again, with the component along `direction` removed at `site`.
def project_out(r, site, direction) = run(r) { site via span(direction) <- 0 }

# `r` again, under a LoReFT `edit`. That is a pair: a `subspace(k)`, and an `affine(k)` that computes its new features.
def loreft(r, site, edit) {
  (space, source) = edit
  return run(r) { site via space <- encode(source, this.site) }
}

# The LoReFT edit of rank `k` at `site`, fitted to make the model continue `prompts` with `answers` of any length.
def fit_loreft(prompts, answers, site, k, epochs=10, pairs=16, lr=0.01, seed=0) {
  edit = [subspace(k, seed=seed), affine(k, seed=seed + 1)]
  loss = -answer_logprob(loreft(run(prompts, answer=answers), site, edit))
  return fit(edit, minimize=loss, epochs=epochs, pairs=pairs, lr=lr, seed=seed)
}
