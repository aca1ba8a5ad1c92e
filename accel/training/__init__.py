"""What a training loop calls on every step."""
