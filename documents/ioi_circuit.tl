# How many heads does indirect object identification need? Rank them by attribution, and keep only the best.
model "openai-community/gpt2" bos=true
from patching import attribution
from circuits import faithfulness_by_score
ioi = data("ioi")

clean   = run(ioi.clean)
corrupt = run(ioi.corrupt)
def metric(r) = logit_diff(r, ioi.answer, ioi.wrong)

scores       = abs(mean(attribution(metric, clean, corrupt, attention_z[layers])))
faithfulness = faithfulness_by_score(metric, clean, corrupt, scores, [0, 5, 10, 15, 20, 30, 45, 70, 144])

save faithfulness to "curve.csv", "curve.png"
# Thirty of the 144 heads give over 80% of the behaviour.
expect faithfulness[size=30] > 0.8
