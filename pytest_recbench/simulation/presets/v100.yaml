format: 1
name: v100
memory: 32GiB
reserved_memory: 2GiB
memory_bandwidth: 900GB/s
flops: {fp64: 7.8e12, fp32: 15.7e12, fp16: 125e12}
operator_overhead: 8us
kernel_latency: 3.7us
matmul_latency: 8.3us
devices_per_host: 8
host_memory: 512GiB
host_bandwidth: 16GB/s
collective_latency: 6.6us
low_latency_bandwidth: 39GB/s
within_host: {bandwidth: 150GB/s, latency: 0.6us}
between_hosts: {bandwidth: 6.25GB/s, latency: 2.7us}
sources:
  - "Device: NVIDIA's V100 datasheet, 32 GB SXM2. FLOP/s are without sparsity, and links are one way."
  - "Host: NVIDIA's DGX-1 datasheet, with a 100 Gb/s adapter for two GPUs."
  - "Links' latencies and low_latency_bandwidth: NCCL's src/graph/tuning.cc, for rings with the LL protocol."
  - "kernel_latency and matmul_latency: fitted to V100 traces of facebookresearch/param."
  - "Assumed: reserved_memory and operator_overhead."
