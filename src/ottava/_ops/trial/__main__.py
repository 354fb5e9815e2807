"""The process of one trial: `python -m ottava._ops.trial FAMILY GPU CAPABILITY FP8 GLUON`."""

import json
import sys

import torch

from ottava._ops.trial import running
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._runtime.trials import REPORT_PREFIX, Family, Outcome


def report(outcome: Outcome) -> None:
    print(f"\n{REPORT_PREFIX}{json.dumps(outcome)}", flush=True)


def main(family: Family, index: int, capability: int, fp8: bool, gluon: bool) -> Outcome:
    torch.set_num_threads(1)
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").item()
    except Exception as error:  # The GPU may be full, or in exclusive use by the process that asked for the trial.
        return Outcome("untried", f"a second process cannot use the GPU ({running.describe(error)})")
    if hardware.chip(index).capability != capability:
        return Outcome("untried", f"GPU {index} is another chip in a new process")
    with hardware.simulating(Chip(capability, running.NUM_SMS)):
        return running.try_family(family, torch.device("cuda", index), fp8, gluon, report)


if __name__ == "__main__":
    report(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1", sys.argv[5] == "1"))  # type: ignore[arg-type]
