# A linear probe: at which layers can a line tell the kinds apart, on rows that it has not seen?
model "openai-community/gpt2" bos=true
from probes import probe_by_layer
train = data("probe#train")
test  = data("probe#test")

def accuracy(control) = probe_by_layer(run(train.prompt), train.kind, run(test.prompt), test.kind, control=control)

save probe=accuracy(false), shuffled=accuracy(true) to "accuracy.csv", "accuracy.png"
