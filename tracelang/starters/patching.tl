# Activation patching: where does the model keep a country, on its way to naming the capital?
model "openai-community/gpt2" bos=true
rows = data("patching")

sweep layer in layers
sweep position in named(country=var("country"), last=-1)

site    = block_output[layer] @ position
clean   = run(rows.clean)
corrupt = run(rows.corrupt)
patched = run(rows.corrupt) { site <- clean.site }

def score(r) = mean(logit_diff(r, rows.answer, rows.wrong))
recovered = (score(patched) - score(corrupt)) / (score(clean) - score(corrupt))

save recovered to "recovered.csv", "recovered.png"
expect score(clean) > 0 > score(corrupt)
