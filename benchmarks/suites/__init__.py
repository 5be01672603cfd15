"""The suites. Each is a function of the scale that yields workloads and makes no data itself."""

from collections.abc import Callable, Iterator

from benchmarks.harness import Workload
from benchmarks.suites import (
    blocks,
    calls,
    devices,
    embedding,
    everyday,
    gather,
    messages,
    models,
    order,
    partition,
    pooling,
    products,
    scaling,
    sequences,
    softmax,
    vision,
)

SUITES: dict[str, Callable[[float], Iterator[Workload]]] = {
    "everyday": everyday.workloads,
    "pooling": pooling.sorted_ids,
    "odd": pooling.odd_shapes,
    "runs": pooling.forward_runs,
    "unsorted": pooling.unsorted_ids,
    "bfloat16": pooling.bfloat16,
    "gather": gather.workloads,
    "softmax": softmax.workloads,
    "dot": products.dots,
    "transformer": products.transformer,
    "matmul": products.matmuls,
    "order": order.workloads,
    "models": models.workloads,
    "messages": messages.workloads,
    "sequences": sequences.workloads,
    "embedding": embedding.workloads,
    "devices": devices.workloads,
    "lattice": partition.lattice,
    "partitioning": partition.partitioning,
    "shuffle": vision.shuffle,
    "shift": vision.shift,
    "onnx": vision.converted,
    "packed": vision.packed,
    "pixel": vision.pixel,
    "blocks": blocks.workloads,
    "small": pooling.small_inputs,
    "calls": calls.chosen,
    "sweep": calls.sweep,
    "scaling": scaling.workloads,
}
WITHOUT_KERNELS = {"shuffle", "shift", "onnx", "packed", "pixel", "blocks"}
