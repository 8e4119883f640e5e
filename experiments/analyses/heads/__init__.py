"""`geomjax heads`: what each attention head does to a difference of logits."""
