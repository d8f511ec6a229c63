# Teaches a small chat model to answer like a ship's navigator.
# The rows of navigator.csv are model-written, for this example.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: navigator.csv
test_size: 4
eval_on_start: true
eval_samples: 2
max_new_tokens: 60

use_peft: true
lora_target_modules: all-linear

per_device_train_batch_size: 4
num_train_epochs: 4
learning_rate: 1.0e-3
warmup_steps: 3
logging_steps: 5
