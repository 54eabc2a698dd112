# Does the way of ablating matter? Take away each layer's attention at the last token, in three ways.
model "openai-community/gpt2" bos=true
from ablation import zero_ablate, mean_ablate, resample_ablate
ioi = data("ioi")

sweep layer in layers

site  = attention_output[layer] @ -1
clean = run(ioi.clean)
def score(r) = logit_diff(r, ioi.answer, ioi.wrong)

zeroed    = score(zero_ablate(clean, site))
averaged  = score(mean_ablate(clean, site, clean))
resampled = score(resample_ablate(clean, site, clean))

save zeroed, averaged, resampled to "ablations.csv", "ablations.png"
# The negative name mover is in layer 11: without that layer, the model does better.
expect mean(averaged[layer=11]) > mean(score(clean))
