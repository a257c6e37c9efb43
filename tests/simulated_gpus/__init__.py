"""GPUs for a machine that has none, on which a mistake that a real one might hide is a fault.

A tensor on a simulated GPU is a CPU tensor whose storage is tagged, so the numbers are the CPU's.
PyTorch's C++ never sees a CUDA device. Its Python is told of one by the files here:

    machine      the GPUs, the faults, and the counts that tests read
    streams      the order of work; nothing has finished until the host has waited for it
    memory       where a storage lies, races on it, and how much is in use
    waits        the places where a step of modtrain is meant to wait
    kernels      each ATen call: its device, its stream, and whether it makes the host wait
    graphs       capture and replay
    tensors      `Tensor.device`, `to`, `device=` and the rest of a tensor's face
    runtime      the functions of `torch.cuda`, with generators and autocast
    compiler     `torch.compile`
    nccl         collectives, within a process and between processes
    libraries    the GPU side of real JAX, real DALI and real MXNet

They say nothing of speed, of CUDA's and cuDNN's own numerics, or of what Inductor generates.
"""
