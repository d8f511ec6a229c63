"""Saves a model with random bf16 weights: random_model.py CONFIG_JSON TOKENIZER FOLDER

TRL needs the tokenizer, though the rows come as ids.
"""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    config, tokenizer, folder = sys.argv[1:]
    torch.manual_seed(0)
    described = AutoConfig.for_model(**json.loads(config))
    AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
