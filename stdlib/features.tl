# Reading and editing the latents of an `sae`, or of any other featurizer. `latents` is one index or a list of them.

# Each latent's `k` largest activations in `r`, along "row" and "token"; the other elements are ineligible.
# Save it with `eligible_only=true context=8` to read the examples.
def top_activating(r, site, dictionary, latents, k=10) {
  activations = r.site via dictionary[latents]
  return where(activations, top(activations, k, over=["row", "token"]))
}

# `r` again, with these latents at zero. What the dictionary does not explain is left as it was.
def ablate_latents(r, site, dictionary, latents) = run(r) { site via dictionary[latents] <- 0 }

# `r` again, with `amount` added to these latents.
def steer_latents(r, site, dictionary, latents, amount) = run(r) { site via dictionary[latents] <- it + amount }
