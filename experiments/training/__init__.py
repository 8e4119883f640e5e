"""What every study shares, whatever its models read: the stages, the trainer, and measurement of checkpoints."""
