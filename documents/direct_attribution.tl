# Which heads write the answer straight to the logits?
model "openai-community/gpt2" bos=true
from lens import attribution_by_head, attribution_outside_heads
ioi = data("ioi")

clean   = run(ioi.clean)
by_head = attribution_by_head(clean, ioi.answer, ioi.wrong)
total   = sum(by_head, over=["layer", "head"]) + attribution_outside_heads(clean, ioi.answer, ioi.wrong)

save effect=mean(by_head) to "heads.csv", "heads.png"
# The parts add up, and head 9.9 is the largest.
expect abs(total - logit_diff(clean, ioi.answer, ioi.wrong)) < 0.001
expect top(mean(by_head), 1, over=["layer", "head"])[layer=9, head=9]
