"""An engine's own process, which answers the driver's calls. Usage: python -m engines.serving DESCRIPTOR

A host's workers import this module again, so its top level holds in them too.
"""

import sys
import time
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection

from opweave.runtime import tables

from .cases import ON_GPU
from .process import NO_TABLES
from .settings import HOST

_HOST_OPTIONS = {} if ON_GPU else import_module(f"{HOST}_on_cpu").OPTIONS


@cache
def _no_tables(folder):
    print(NO_TABLES, flush=True)
    return {}


tables.tables_in = _no_tables
host = import_module(f".on_{HOST}", __package__)

if __name__ == "__main__":
    driver = Connection(int(sys.argv[1]))
    case, checkpoint, has_lora, options = driver.recv()
    engine = host.Engine(case, checkpoint, has_lora, _HOST_OPTIONS | options)
    while True:
        method, arguments = driver.recv()
        began = time.perf_counter()
        result = getattr(engine, method)(*arguments)
        driver.send((result, time.perf_counter() - began))
