# LoRA at ZeRO stage 3, with weights and optimizer in host memory and every layer recomputed.
# The model is gated: accept its licence on the hub, and run `hf auth login`.
model_name_or_path: meta-llama/Llama-2-7b-hf
output_dir: out/d-zero3-lora

dataset_name: databricks/databricks-dolly-15k
max_length: 2048

use_peft: true
lora_target_modules: all-linear
lora_r: 16
lora_alpha: 32

per_device_train_batch_size: 4

device: cuda
device_memory: 8GiB
host_memory: 64GiB
nproc_per_node: 4
deepspeed: d-zero3-lora.deepspeed.json
gradient_checkpointing: true
