"""SFTTrainer and SFTConfig. The ranks are child processes, which the script serves."""
