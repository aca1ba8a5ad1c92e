"""What the commands do: doctor, selftest, check and run."""
