format: 1
name: cpu
device: cpu
memory: 8GiB
reserved_memory: 512MiB
scratch: 2
collective_scratch: 4
memory_bandwidth: 10GB/s
flops: {fp32: 60e9}
operator_overhead: 10us
devices_per_host: 8
host_memory: 64GiB
host_bandwidth: 10GB/s
collective_latency: 150us
within_host: {bandwidth: 1GB/s, latency: 50us}
between_hosts: {bandwidth: 1GB/s, latency: 100us}
sources:
  - "Assumed: round figures for one core and gloo, as a start for `recbench calibrate`."
  - "Rounded up from a calibration with glibc 2.36: reserved_memory and the two kinds of scratch."
