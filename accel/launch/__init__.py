"""From a launcher's variables to ranks. Imports no torch."""
