"""Supervised fine-tuning of language models inside a memory plan that is known before launch."""
