"""The parts of `torch.cuda` and `torch.distributed` that PyTorch's CPU build lacks."""

import functools
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "broadcast",
)


def complete_cuda():
    native, cuda = torch._C, torch.cuda
    count = native._accelerator_hooks_device_count
    memory = int(os.environ.get("ZEROSHARD_SIMULATOR_MEMORY") or 80 << 30)
    gpu = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=memory)
    # These are an H100's. transformers chooses how to run experts by them.
    vars(gpu).update(memory_clock_rate=2619000, memory_bus_width=5120, multi_processor_count=132)
    vars(gpu).update(clock_rate=1980000, L2_cache_size=50 << 20)

    cuda._initialized = True
    cuda.default_generators = tuple(map(native._accelerator_getDefaultGenerator, range(count())))
    # As on a real GPU, Python starts CUDA at its first use, and until then only queues its seeds.
    cuda._initialized = False
    native._cuda_init, cuda._cudart = lambda: None, object()
    cuda._queued_calls.clear()
    native._cuda_getDeviceCount = cuda.device_count = count
    native._cuda_getDevice = native._accelerator_getDeviceIndex
    native._cuda_setDevice = native._accelerator_setDeviceIndex
    native._cuda_synchronize = lambda: native._accelerator_synchronizeDevice(cuda.current_device())
    native._cuda_emptyCache = lambda: None
    native._cuda_getCurrentRawStream = lambda index: 0
    cuda._exchange_device = native._accelerator_exchangeDevice
    cuda._maybe_exchange_device = native._accelerator_maybeExchangeDevice
    cuda._get_device_properties = lambda index: gpu
    cuda.is_current_stream_capturing = lambda: "ZEROSHARD_SIMULATOR_CAPTURES" in os.environ
    cuda.is_bf16_supported = lambda including_emulation=True: True


def through_the_host(collective):
    @functools.wraps(collective)
    def call(*arguments, **options):
        leaves, structure = pytree.tree_flatten((arguments, options))
        # The first argument of a gather is only written, and may be uninitialized.
        outputs = len(pytree.tree_leaves(arguments[:1])) if "gather" in collective.__name__ else 0
        copies = {
            index: torch.empty_like(leaf, device="cpu") if index < outputs else leaf.cpu()
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda
        }
        given, named = structure.unflatten([copies.get(*each) for each in enumerate(leaves)])
        # Unlike NCCL, Gloo has no mean of integers.
        averages = (
            named.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.AVG
            and not given[0].is_floating_point()
        )
        work = collective(*given, **(named | {"op": dist.ReduceOp.SUM} if averages else named))
        if work is not None:
            work.wait()
        if averages:
            given[0].floor_divide_(dist.get_world_size(named.get("group")))
        for index, copy in copies.items():
            leaves[index].detach().copy_(copy)
        return work

    return call


def complete_distributed():
    """A program's own NCCL group becomes a Gloo group. zeroshard's keeps the simulated NCCL."""
    begin, barrier = dist.init_process_group, dist.barrier

    def init_process_group(backend=None, *arguments, device_id=None, **options):
        return begin("cpu:gloo", *arguments, **options)

    dist.init_process_group = init_process_group
    dist.barrier = lambda group=None, device_ids=None: barrier(group)
    for name in COLLECTIVES:
        setattr(dist, name, through_the_host(getattr(dist, name)))


def install():
    os.environ["USE_HUB_KERNELS"] = "0"  # Those are binaries and Triton code for real GPUs.
    complete_cuda()
    complete_distributed()
