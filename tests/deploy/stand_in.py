"""A stand-in for the program that it is named after. It records its call and does none of that program's work.

Servers wait for a signal. `afresh` exits with AFRESH_EXIT, or with `wait` there, 0 some time after a SIGTERM.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

name, arguments = Path(sys.argv[0]).name, sys.argv[1:]


def record(name, **more):
    call = {"name": name, "arguments": arguments, "environment": dict(os.environ), "pid": os.getpid(), **more}
    with Path(os.environ["CALLS"]).open("a") as log:
        log.write(json.dumps(call) + "\n")


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
record(name, stdin=sys.stdin.read() if name == "redis-server" else None)
if os.environ.get("BROKEN") == name or (os.environ.get("BROKEN") and name == "python"):
    sys.exit(1)
# A check fails until the server that it asks about has started.
for check, server in {"ping()": '"redis-server"', "health-check": '"--head"', "ray.nodes()": '"srun"'}.items():
    if check in " ".join(arguments):
        sys.exit(server not in Path(os.environ["CALLS"]).read_text())
if name == "redis-server" or "--block" in arguments:
    signal.sigwait([signal.SIGTERM])
elif name == "afresh" and (ending := os.environ.get("AFRESH_EXIT", "0")) != "wait":
    sys.exit(int(ending))
elif name == "afresh":
    signal.sigwait([signal.SIGTERM])
    record("stopping")
    time.sleep(1)
    record("aborted" if signal.SIGTERM in signal.sigpending() else "checkpoint")
