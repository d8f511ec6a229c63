"""Starting ranks, what they tell each other outside the engine, and how they end together."""
