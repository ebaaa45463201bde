"""What several tests and their child processes do with a server."""

import json
import logging
import os
import subprocess
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

from block import BY_ROWS, assert_right, rows_of
from opweave.ops import lora as specs
from opweave.ops import moe as expert_specs
from opweave.ops import quant_experts
from opweave.runtime import backend, routing


def check(server, requests, padding=0):
    server.select(requests)
    adapters = rows_of(requests)
    for name, layer in server.layers[0].items():
        x = server.block.inputs(name, len(adapters) + padding)
        own = x.chunk(server.shards, 1)[server.shard].contiguous() if name in BY_ROWS else x
        with server.running():
            got, _ = layer(own)
        assert_right(got, server.block.expected(name, x, adapters, server.shard, server.shards))


def check_experts(server, requests):
    server.select(requests)
    mixture, adapters = server.mixture, rows_of(requests)
    inputs = mixture.inputs(len(adapters))
    expected = mixture.expected(*inputs, adapters)
    mixture.assert_right(server.experts(*inputs), expected)


def compiling_lazily():
    """For a test of a few token counts, since a start compiles for all."""
    return mock.patch("opweave.integrations.serving.start.sources", return_value=[])


def start_line(host, start):
    logger, handler = logging.getLogger(host.LOGGER), BufferingHandler(capacity=100)
    logger.setLevel(logging.INFO)
    with mock.patch.object(logger, "handlers", [handler]):
        start()
    (record,) = handler.buffer
    return record.getMessage()


def programs_used(work):
    for op in (expert_specs.experts, expert_specs.experts_with_lora, *quant_experts.EXPERTS.values()):
        op._forget_plans()
    for op in (specs.lora_linear, specs.add_lora, specs.bgmv_shrink, specs.bgmv_expand_slice, routing.route_rows):
        op._forget_plans()
    found, functions = set(), backend.Backend.functions

    def recording(self, program):
        found.update(program.units)
        return functions(self, program)

    with mock.patch.object(backend.Backend, "functions", recording):
        work()
    assert found
    return found


def programs_compiled(work):
    with mock.patch.object(backend, "compile_unit", wraps=backend.compile_unit) as compile_unit:
        result = work()
    return {call.args[0] for call in compile_unit.call_args_list}, result


def child(script, *words, **environment):
    command = [sys.executable, Path(__file__).with_name(script), *map(str, words)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output_of(*children):
    try:
        outputs = [process.communicate(timeout=550)[0] for process in children]
    finally:
        for process in children:
            process.kill()
    assert not any(process.returncode for process in children), "\n".join(outputs)
    return "\n".join(outputs)


def report_in(output):
    return json.loads(next(line for line in output.splitlines() if line.startswith("report ")).removeprefix("report "))
