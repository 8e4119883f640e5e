"""`geomjax finetune`: a trained model and a file of examples, over many seeds."""
