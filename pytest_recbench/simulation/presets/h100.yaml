format: 1
name: h100
memory: 80GiB
reserved_memory: 2GiB
memory_bandwidth: 3.35TB/s
flops: {fp64: 67e12, fp32: 67e12, tf32: 495e12, fp16: 989e12, bf16: 989e12, fp8: 1979e12}
operator_overhead: 8us
kernel_latency: 3.7us
matmul_latency: 8.3us
devices_per_host: 8
host_memory: 2TiB
host_bandwidth: 64GB/s
collective_latency: 6.6us
low_latency_bandwidth: 141GB/s
within_host: {bandwidth: 450GB/s, latency: 0.6us}
between_hosts: {bandwidth: 50GB/s, latency: 2.7us}
sources:
  - "Device: NVIDIA's H100 datasheet, SXM. FLOP/s are without sparsity, and links are one way."
  - "Host: NVIDIA's DGX H100 datasheet, with a 400 Gb/s adapter for each GPU."
  - "Links' latencies and low_latency_bandwidth: NCCL's src/graph/tuning.cc, for rings with the LL protocol."
  - "kernel_latency and matmul_latency: fitted to V100 traces of facebookresearch/param."
  - "Assumed: reserved_memory and operator_overhead."
