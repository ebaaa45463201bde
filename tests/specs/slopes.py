"""A derived backward against finite differences of the spec in float64, and its kernels against its own spec."""

import torch

from opweave.codegen.target import TARGETS
from opweave.gradients.spec import has_gradient
from opweave.reference.arithmetic import Bounded
from opweave.reference.evaluator import Evaluator
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.runtime.training import constants
from opweave.testing import MismatchError, check

_STEP, _MOST_ERROR = 1e-7, 1e-4


def check_gradients(op, arguments, seed):
    """Returns how many arguments' gradients it could compare."""
    generator = torch.Generator().manual_seed(seed)

    def noise(like):
        return torch.randn(like.shape, generator=generator, dtype=torch.float64)

    wanted = [name for name, one in arguments.items() if _has_slope(one)]
    for name in wanted:  # away from ties and kinks
        arguments[name].add_(noise(arguments[name]) / 4)
    binding = bind(op._spec, list(arguments.values()))
    written = (one for one in binding.body.tensors if one.role in ("inout", "out"))
    results = {one.name: binding.dtype(one.dtype).torch for one in written if has_gradient(one)}
    if not wanted or not results:
        return 0
    trained = op._training.trained(binding.statics, wanted)
    spec, backward = trained.backward(chunks=3 if seed % 3 == 2 else 1)

    start = _evaluated(binding, {})
    known = {name: start[name].slack.isfinite().expand_as(start[name].value) for name in results if name in start}
    if known.keys() < results.keys() or not all(start[name].value[known[name]].isfinite().all() for name in known):
        return 0
    upstream = {name: (noise(start[name].value) * known[name]).to(dtype) for name, dtype in results.items()}
    given = [upstream[name] for name in spec.takes_gradient_of]
    given += [upstream.get(one.name) for one in binding.body.outputs]
    saving = bind(trained.derivation.saving, list(arguments.values()))
    left, saved = _evaluated(saving, {}), [saving.body.outputs[at] for at in trained.derivation.saved]
    exact = {one.name: left[one.name].value for one in saved}
    rounded = (exact[one.name].to(saving.dtype(one.dtype).torch) for one in saved)
    offered = [*arguments.values(), *constants(op._spec, binding), *rounded, *given]
    taken = [offered[at] for at in spec.takes]
    found = _evaluated(bind(spec, taken), exact)
    gradients = [*(found[one.name].value for one in spec.sample_body.outputs), *given]
    if spec.output_count:
        check(backward, *taken)
        assert program_for(backward, taken, TARGETS["sm_90a"]).units
    if saved:
        check(trained.forward, *(one.clone() if isinstance(one, torch.Tensor) else one for one in arguments.values()))

    def slope(name, step):
        moved = _evaluated(binding, {name: arguments[name].double() + step})
        changes = ((moved[one].value - start[one].value) * upstream[one].double() for one in results)
        return sum(float(change[known[one]].sum()) for one, change in zip(results, changes)) / _STEP

    compared = 0
    largest = max([1.0, *(float(start[name].value[known[name]].abs().sum()) for name in known)])
    for name, at in zip(wanted, spec.gives):
        direction = noise(arguments[name])
        terms = gradients[at] * direction
        after, before = slope(name, direction * _STEP), -slope(name, direction * -_STEP)
        room = _MOST_ERROR * max(abs(after), float(terms.nan_to_num(0, 0, 0).abs().sum())) + largest * 1e-15 / _STEP
        if abs(after - before) <= room:  # or else it lies on a kink
            compared += 1
            if not abs(float(terms.sum()) - (after + before) / 2) <= room:
                raise MismatchError(f"the gradient of {name} gives a slope of {float(terms.sum())}, expected {after}")
    return compared


def _has_slope(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1


def _evaluated(binding, moved):
    given = binding.logical_tensors() | moved
    results = Evaluator(binding.body, binding.sizes, binding.dtypes, given, binding.scalars, binding.device).run()
    return {name: Bounded(one.double()) for name, one in given.items()} | results
