"""DeepSpeed's JSON: its keys, how it is read, and the settings that it makes."""
