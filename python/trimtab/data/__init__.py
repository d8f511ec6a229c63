"""From users' rows to the token files that the engine trains on."""
