"""The long run of the property test: python -m benchmarks.habits [COUNT [FIRST_SEED]]"""

from __future__ import annotations

import collections
import sys

from nbtrt.backend import builder
from nbtrt.backend.machine import this_machine
from nbtrt.backend.preflight import choose_target
from nbtrt.core.settings import Settings
from tests.habits import trial


def main(count: int = 500, first: int = 0) -> int:
    endings = collections.Counter[str]()
    with builder.shared_worker(choose_target(this_machine(), Settings())):
        for seed in range(first, first + count):
            try:
                endings[trial(seed)] += 1
            except Exception as error:  # a wrong result, or an error that is not nbtrt's
                endings["WRONG"] += 1
                print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(", ".join(f"{number} {ending}" for ending, number in endings.most_common()))
    return bool(endings["WRONG"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
