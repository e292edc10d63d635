"""Times a training step and a sampling step beside diffusers: python -m benchmarks.speed"""

import argparse
import importlib
import multiprocessing
import time
from typing import Any

from benchmarks.measure import Job, Result

TIME_LIMIT = 580  # seconds, for the whole command
OURS = "diffusion_jax"


def main() -> None:
    deadline = time.monotonic() + TIME_LIMIT
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="cifar10")
    parser.add_argument("--train_batch", type=int, help="default: 128, or 16 on a CPU")
    parser.add_argument("--sample_batch", type=int, help="default: 256, or 16 on a CPU")
    parser.add_argument("--no_compile", action="store_true", help="leave out torch.compile")
    flags = parser.parse_args()

    on_cpu = _alone(deadline, "jax", "default_backend") == "cpu"
    flops = _alone(deadline, "benchmarks.peer", "forward_flops", flags.config)
    batches = {
        "sample": flags.sample_batch or (16 if on_cpu else 256),
        "train": flags.train_batch or (16 if on_cpu else 128),
    }
    dtype = "float32" if on_cpu else "bfloat16"
    contenders = [(OURS, dtype, False), ("diffusers", dtype, False)]
    if on_cpu and _alone(deadline, "torch.cpu", "_is_avx512_bf16_supported"):
        contenders.append(("diffusers, bfloat16", "bfloat16", False))
    if not flags.no_compile:  # last, so that only it is lost if time runs out
        contenders.append(("diffusers, torch.compile", dtype, True))

    results: dict[tuple[str, Job], Result] = {}
    for name, dtype, compiled in contenders:
        for task, batch_size in batches.items():
            job = Job(flags.config, task, batch_size, dtype, compiled)
            module = "benchmarks.ours" if name == OURS else "benchmarks.peer"
            try:
                results[name, job] = result = _alone(deadline, module, "run", job)
                print(f"{task}, {name}: {result.images_per_second:,.1f} images/s", flush=True)
            except multiprocessing.TimeoutError:
                print(f"{task}, {name}: not finished within the time limit", flush=True)
    print(_table(results, flops))


def _alone(deadline: float, module: str, function: str, *arguments: object) -> Any:
    """Calls a function in a new process, which has the device and its peak memory to itself."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        call = pool.apply_async(_call, (module, function, *arguments))
        return call.get(max(0, deadline - time.monotonic()))


def _call(module: str, function: str, *arguments: object) -> Any:
    multiprocessing.current_process().daemon = False  # torch.compile starts workers of its own
    return getattr(importlib.import_module(module), function)(*arguments)


def _table(results: dict[tuple[str, Job], Result], forward_flops: int) -> str:
    ceilings: dict[str, float] = {}
    for (_, job), result in results.items():
        ceilings[job.dtype] = max(ceilings.get(job.dtype, 0), result.matmul_flops)
    ours = {job.task: result for (name, job), result in results.items() if name == OURS}
    lines = [
        f"\nA forward pass is {forward_flops / 1e9:.2f} GFLOP. Matrix-product ceiling: "
        + ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, rate in ceilings.items()),
        "\n| step | batch | library | device | images/s | spread | ours ÷ this | peak memory "
        "| of ceiling | warm-up |",
        "|---" * 10 + "|",
    ]
    for (name, job), result in sorted(
        results.items(), key=lambda item: item[0][1].task == "sample"
    ):
        rate = result.images_per_second
        # A backward pass is two more products for each one forward.
        flops = forward_flops * (3 if job.task == "train" else 1)
        ratio = f"{ours[job.task].images_per_second / rate:.2f}×" if job.task in ours else "?"
        lines.append(
            f"| {job.task} | {job.batch_size} | {name} | {result.device} | {rate:,.1f} "
            f"| {result.spread:.0%} | {ratio} | {result.peak_bytes / 1e9:.1f} GB "
            f"| {rate * flops / ceilings[job.dtype]:.0%} | {result.first_seconds:.0f} s |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    main()
