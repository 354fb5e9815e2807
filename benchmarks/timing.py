"""What the benchmarks share. The GPU is limited by power, so rivals take turns and a figure is the median round."""

import statistics
import time

import torch

BF16, MIB = torch.bfloat16, 2**20


def milliseconds(step, count):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count * 1e3


def race(steps, rounds=5, round_ms=300):
    """The milliseconds of each of these named functions."""
    for step in steps.values():
        milliseconds(step, 8)
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(milliseconds(step, max(3, int(round_ms / milliseconds(step, 2)))))
    return {name: statistics.median(found) for name, found in times.items()}


def peak_mib(step, floor):
    """Of one step, above the `floor` of what was allocated before its model was built."""
    torch.cuda.reset_peak_memory_stats()
    step()
    return round((torch.cuda.max_memory_allocated() - floor) / MIB)


def training_step(forward, learned):
    """Forward and backward, with one random gradient for all steps."""
    grads = []

    def step():
        y = forward()
        if not grads:
            grads.append(torch.randn_like(y))
        y.backward(grads[0])
        for tensor in learned:
            tensor.grad = None

    return step


def print_kernels(steps, most=16):
    """Once the profiler has run, every launch is slower. So this comes after all timing."""
    for name, step in steps.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            step()
            torch.cuda.synchronize()
        rows = sorted(((e.device_time_total / 1e3, e.count, e.key) for e in profile.key_averages()), reverse=True)
        print(f"{name}: the GPU works for {sum(row[0] for row in rows):.3f} ms")
        for row in rows[:most]:
            print("{:9.3f} {:4} {:.110}".format(*row))
