"""One package for each vendor, whose ``VENDOR`` describes it. They are found by listing this folder."""
