# All weights of a 32B model, on four nodes. Saving needs no more memory than training.
# docs/clusters.md shows how to start the nodes.
model_name_or_path: Qwen/Qwen2.5-32B
output_dir: out/b-save

dataset_name: trl-lib/Capybara
max_length: 16000

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
max_steps: 20
eval_steps: 20
save_steps: 20

learning_rate: 5.0e-6
lr_scheduler_type: constant
adam_beta2: 0.98
adam_epsilon: 1.0e-5
weight_decay: 0.1

device: cuda
device_memory: 24GiB
nnodes: 4
nproc_per_node: 8
bf16: true
tensor_parallel_size: 8
sequence_parallel: true
zero_stage: 3
offload_optimizer: none
offload_param: none
gradient_checkpointing: true
