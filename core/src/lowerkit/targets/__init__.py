"""What the runtime on a device has: its kernels and its limits, in each release of ExecuTorch."""
