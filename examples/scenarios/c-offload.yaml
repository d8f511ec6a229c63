# All weights of a 14B model, on four GPUs of 40 GB, with the optimizer in host memory.
# With `--offload_param cpu --device_memory 8GiB` it fits small GPUs, still at stage 2.
model_name_or_path: Qwen/Qwen2.5-14B
output_dir: out/c-offload

dataset_name: yahma/alpaca-cleaned
max_length: 512

num_train_epochs: 1
learning_rate: 2.0e-5
lr_scheduler_type: constant

device: cuda
device_memory: 33GiB
host_memory: 320GiB
nproc_per_node: 4
deepspeed: c-offload.deepspeed.json
