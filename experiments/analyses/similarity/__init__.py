"""`geomjax similarity`: how alike runs are in their spaces, predictions, heads and neurons."""
