# How few of the stream's 768 units carry the day? Learn a mask, under a growing penalty on its size.
model "openai-community/gpt2"
from alignment import dbm, interchange_accuracy
train = data("weekdays#train")
test  = data("weekdays#test")

sweep penalty in [0.3, 1, 3, 10]

site = block_output[9] @ -1
kept = dbm(train.input, train.counterfactual_inputs[0], train.cf_answer, site, penalty, epochs=6)

units    = sum(kept.mask, over="feature")
accuracy = interchange_accuracy(test.input, test.counterfactual_inputs[0], test.cf_answer, site via kept)

save units, accuracy to "units.csv", "units.png"
# Under a third of the units move the answer on most test rows.
expect units[penalty=3] < d_model / 3 and accuracy[penalty=3] > 0.6
