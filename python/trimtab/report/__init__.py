"""The HTML page of a plan or a run. It is made from JSON alone, and imports no torch."""
