# Which heads tell the name mover 9.9 where to look? Patch the path from each into its query.
model "openai-community/gpt2" bos=true
from patching import path_patch
ioi = data("ioi")

sweep layer in 5..9
sweep head in heads

clean   = run(ioi.clean)
patched = path_patch(clean, run(ioi.corrupt), attention_z[layer, head=head] @ -1, attention_query[9, head=9] @ -1)

def score(r) = mean(logit_diff(r, ioi.answer, ioi.wrong))
change = score(patched) - score(clean)

save change to "paths.csv", "paths.png"
# The S-inhibition heads 7.9, 8.6 and 8.10 matter most.
expect top(-change, 3, over=[layer, head]) == ((layer, head) in [(7, 9), (8, 6), (8, 10)])
