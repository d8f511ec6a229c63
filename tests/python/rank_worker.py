"""A rank that trains one job after another, which spares each the import of torch.

Each line of standard input is a job's flags as JSON, and is answered by a line when it is done.
"""

import json
import os
import sys

from trimtab.cli import train
from trimtab.host import terminal
from trimtab.launch.group import Group
from trimtab.settings.flags import parse_flags
from trimtab.settings.launcher import launched
from trimtab.settings.sources import load_config

terminal.mute(True)
group = Group(launched(), timeout=60)
try:
    group.connect("cpu")
    for line in sys.stdin:
        job = json.loads(line)
        os.environ["TRIMTAB_STREAM_ORDER"] = job["order"]
        group.native_collectives = job["native"]
        train.run(load_config(parse_flags(job["flags"])), set(), group)
        print("done", flush=True)
    group.leave()
except BaseException as error:
    group.abort(error)
