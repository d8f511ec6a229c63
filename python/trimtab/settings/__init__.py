"""The settings: their one definition, and how flags and files become them."""
