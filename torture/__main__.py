"""`make torture`, or `python -m torture [--kills N] [--seed N] [--db KIND]`. Exits with 1 on any violation."""

import argparse
import json
import random

from torture.running import run

parser = argparse.ArgumentParser(prog="python -m torture")
parser.add_argument("--kills", type=int, default=1000, help="for each database")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="fixes the faults, but not their timing")
parser.add_argument("--db", choices=["sqlite", "postgres"], help="by default both")
parser.add_argument("--without-token-check", action="store_true", help="break the store, to see the checker fail")
arguments = parser.parse_args()
broken = False
for kind in [arguments.db] if arguments.db else ["sqlite", "postgres"]:
    report = run(kind, arguments.kills, arguments.seed, not arguments.without_token_check)
    print(f"{kind}, seed {arguments.seed}: {json.dumps(report, indent=2)}", flush=True)
    broken |= bool(report["violations"])
raise SystemExit(broken)
