"""The WebGPU engine. Only `adapters` and `queue` touch wgpu, and `adapters` only when it must."""
