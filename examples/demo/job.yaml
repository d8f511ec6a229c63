# Teaches a small chat model to answer like a ship's navigator.
# The rows of navigator.jsonl are model-written, for this example.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: navigator.jsonl
test_size: 4
eval_on_start: true

use_peft: true
lora_target_modules: all-linear

per_device_train_batch_size: 4
num_train_epochs: 4
learning_rate: 1.0e-3
warmup_steps: 3
logging_steps: 5
