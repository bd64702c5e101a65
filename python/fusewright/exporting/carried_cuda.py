"""A candidate for a GPU carries a copy of what follows."""

import torch
from torch.utils.cpp_extension import load_inline

from fusewright.exporting.carried import name_for


def built(source: str, flags: list[str]) -> str:
    """PyTorch's headers would take a minute to compile, and the kernels need none."""
    return str(
        load_inline(
            name_for(source, flags),
            cpp_sources=[],
            cuda_sources=source,
            extra_cuda_cflags=flags,
            is_python_module=False,
            no_implicit_headers=True,
        )
    )


def stream_of(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def reserve_draws(device: torch.device, blocks: int) -> tuple[int, int]:
    """The Philox key and first counter. The generator is left where eager would leave it."""
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4 * blocks)
    return generator.initial_seed(), offset // 4
