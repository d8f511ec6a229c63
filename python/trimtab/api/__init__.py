"""The trainers and their configs. The ranks are child processes, which the script serves."""
