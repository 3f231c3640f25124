format: 1
name: a100
memory: 80GiB
reserved_memory: 2GiB
memory_bandwidth: 2039GB/s
flops: {fp64: 19.5e12, fp32: 19.5e12, tf32: 156e12, fp16: 312e12, bf16: 312e12}
operator_overhead: 8us
kernel_latency: 3.7us
matmul_latency: 8.3us
devices_per_host: 8
host_memory: 2TiB
host_bandwidth: 32GB/s
collective_latency: 6.6us
low_latency_bandwidth: 87.7GB/s
within_host: {bandwidth: 300GB/s, latency: 0.6us}
between_hosts: {bandwidth: 25GB/s, latency: 2.7us}
sources:
  - "Device: NVIDIA's A100 datasheet, 80 GB SXM. FLOP/s are without sparsity, and links are one way."
  - "Host: NVIDIA's DGX A100 datasheet, 640 GB, with a 200 Gb/s adapter for each GPU."
  - "Links' latencies and low_latency_bandwidth: NCCL's src/graph/tuning.cc, for rings with the LL protocol."
  - "kernel_latency and matmul_latency: fitted to V100 traces of facebookresearch/param."
  - "Assumed: reserved_memory and operator_overhead."
