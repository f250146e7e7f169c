# DDP on one machine: accelerate launch --config_file launch/accelerate/ddp.yaml --num_processes GPUS SCRIPT
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: bf16
use_cpu: false
