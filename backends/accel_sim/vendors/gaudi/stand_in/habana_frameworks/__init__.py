"""A simulated Gaudi software stack."""
