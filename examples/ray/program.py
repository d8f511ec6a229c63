"""Trains from a Ray program: python program.py --config job.yaml --nnodes 2"""

import sys

import ray
import ray.train

import trimtab.ray


class PrintReports(ray.train.UserCallback):
    def after_report(self, run_context: object, metrics: list[dict], checkpoint: object) -> None:
        print("Ray heard", metrics[0], checkpoint)


ray.init("auto")
result = trimtab.ray.train(sys.argv[1:], max_failures=1, callbacks=[PrintReports()])
if result.checkpoint:
    print(f"Ray's last checkpoint is {result.checkpoint.path}, of step {result.metrics['step']}")
