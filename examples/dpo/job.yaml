# DPO of an adapter, which is also the reference. See docs/preferences.md.
objective: dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
test_size: 32
loss_type: [sigmoid, sft]
learning_rate: 2.0e-4
per_device_train_batch_size: 8
num_train_epochs: 1
logging_steps: 2
