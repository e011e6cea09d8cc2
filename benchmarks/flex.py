"""Times PyTorch's FlexAttention on a bfloat16 window.

It has a process of its own, since a process has room for one profiler. It reads the problem as a
line of JSON, answers when it has compiled, and times after a second line.
"""

import itertools
import json
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK = 128


def _mask_mod(grid: list[int], window: dict[str, list[Any]]) -> Callable[..., Any]:
    """The rule of docs/windows.md, for axes that are not periodic."""
    options = [window[name] for name in ("size", "dilation", "stride", "causal")]
    axes = list(zip(grid, *options, strict=True))[::-1]

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        found = (query < math.prod(grid)) & (key < math.prod(grid))
        for length, size, dilation, stride, causal in axes:
            own, other = (query % length, key % length) if len(axes) > 1 else (query, key)
            query, key, count = query // length, key // length, length // dilation
            if dilation > 1:
                found = found & (own % dilation == other % dilation)
                own, other = own // dilation, other // dilation
            if causal:
                found = found & (other <= own) & (own - other < size)
            else:
                first = (own // stride * stride + stride // 2 - size // 2).clamp(0, count - size)
                found = found & (first <= other) & (other < first + size)
        return found

    return sees


def _block_mask(sees: Callable[..., Any], tokens: int) -> Any:
    """A row of blocks at a time: the whole mask would not fit, and compiling it takes minutes."""
    every = torch.arange(math.ceil(tokens / BLOCK) * BLOCK, device="cuda", dtype=torch.int32)
    counts = torch.stack(
        [
            sees(0, 0, rows[:, None], every).view(BLOCK, -1, BLOCK).sum((0, 2))
            for rows in every.split(BLOCK)
        ]
    )[None, None]
    lists = []
    for chosen in (counts > 0) & (counts < BLOCK**2), counts == BLOCK**2:
        order = chosen.int().argsort(dim=-1, descending=True, stable=True)
        lists += [chosen.sum(-1).int(), order.int().contiguous()]
    return BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=BLOCK, mask_mod=sees, seq_lengths=(tokens, tokens)
    )


def _milliseconds(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            function()
            torch.cuda.synchronize()
        kernels = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        times.append(sum(x.device_time for x in kernels) / 1e3)
    return statistics.median(times)


def main() -> None:
    problem = json.loads(sys.stdin.readline())
    batch, *grid, heads, dim = problem["shape"]
    tokens, sees = math.prod(grid), _mask_mod(grid, problem["window"])
    for row, places in problem["rows"].items():
        mask = sees(0, 0, torch.tensor(int(row)), torch.arange(tokens)).view(grid)
        assert mask.nonzero().tolist() == [list(x) for x in itertools.product(*places)]
    block_mask, attend = _block_mask(sees, tokens), torch.compile(flex_attention, dynamic=False)
    *inputs, cotangent = (
        torch.randn(batch, heads, tokens, dim, device="cuda", dtype=torch.bfloat16) for _ in "qkvo"
    )
    inputs = [x.requires_grad_() for x in inputs]

    def forward() -> Any:
        return attend(*inputs, block_mask=block_mask)

    passes = [forward, lambda: torch.autograd.grad(forward(), inputs, cotangent)]
    passes[1]()
    torch.cuda.synchronize()
    print("compiled", flush=True)
    sys.stdin.readline()
    print(json.dumps([_milliseconds(x) for x in passes]))


if __name__ == "__main__":
    main()
