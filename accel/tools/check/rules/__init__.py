"""The rules. Each is a function from a ``Tree`` to its matches."""

from accel.tools.check.rules import cuda_api, devices, distributed, gathered, limits, packages, precision, seeding

# Rules for whole idioms come first, and claim the nodes that the later ones would report again.
RULES = (
    devices.fallbacks,
    seeding.cuda_seeding,
    precision.autocasts,
    precision.scalers,
    devices.device_objects,
    devices.device_strings,
    devices.moves,
    devices.card_numbers,
    devices.tensor_tests,
    distributed.libraries,
    distributed.ranks_from_count,
    distributed.wrappers,
    distributed.group_arguments,
    distributed.collectives,
    distributed.reductions,
    gathered.lost_writes,
    cuda_api.tensor_types,
    cuda_api.vendor_calls,
    cuda_api.masks,
    packages.imports,
    packages.options,
    limits.wide_types,
    limits.complex_functions,
    limits.layouts,
    limits.compilers,
    limits.pinning,
    limits.fused_optimizers,
    limits.generators,
    limits.dynamic_shapes,
    limits.unmarked_steps,
)
