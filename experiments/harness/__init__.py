"""What every analysis and the trainer stand on: flags, the store, the inference loop and the estimator."""
