# Ablation: remove the information that an activation carries about the prompt. Each function gives a run.

# `r` again, with `site` set to zero.
def zero_ablate(r, site) = run(r) { site <- 0 }

# `r` again, with `site` set to its mean over the rows and tokens of the run `reference`.
def mean_ablate(r, site, reference) = run(r) { site <- mean(reference.site, over=["row", "token"]) }

# `r` again, with each token of `site` set to its mean over the rows of `reference` that agree in the column `by`.
def group_mean_ablate(r, site, reference, by) = run(r) { site <- mean(reference.site, by=by) }

# `r` again, with each row's `site` taken from another row of the run `reference`.
def resample_ablate(r, site, reference, seed=0) = run(r) { site <- shuffle(reference.site, seed=seed) }
