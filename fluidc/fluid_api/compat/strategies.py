"""The settings of a CompiledProgram. Only `gradient_scale_strategy` can change a result."""

import enum
from dataclasses import dataclass, field


class GradientScaleStrategy(enum.IntEnum):
    """Whether the places' gradients are averaged, or summed (`One`)."""

    CoeffNumDevice = 0
    One = 1
    Customized = 2


class ReduceStrategy(enum.IntEnum):
    AllReduce = 0
    Reduce = 1


@dataclass
class BuildStrategy:
    """How Paddle rewrites a program. fluidc's passes need no such advice."""

    gradient_scale_strategy: int = GradientScaleStrategy.CoeffNumDevice
    reduce_strategy: int = ReduceStrategy.AllReduce
    num_trainers: int = 1
    trainer_id: int = 0
    trainers_endpoints: list[str] = field(default_factory=list)
    async_mode: bool = False
    sync_batch_norm: bool = False
    cache_runtime_context: bool = False
    debug_graphviz_path: str = ""
    enable_auto_fusion: bool = False
    enable_backward_optimizer_op_deps: bool = True
    enable_inplace: bool = True
    enable_sequential_execution: bool = False
    fuse_all_optimizer_ops: bool = False
    fuse_all_reduce_ops: bool = True
    fuse_bn_act_ops: bool = False
    fuse_broadcast_ops: bool = True
    fuse_elewise_add_act_ops: bool = False
    fuse_relu_depthwise_conv: bool = False
    memory_optimize: bool | None = None
    remove_unnecessary_lock: bool = True

    GradientScaleStrategy = GradientScaleStrategy
    ReduceStrategy = ReduceStrategy


@dataclass
class ExecutionStrategy:
    """How Paddle schedules operators. For fluidc's threads, see `set_num_threads`."""

    num_threads: int = 0
    num_iteration_per_drop_scope: int = 100
    num_iteration_per_run: int = 1
    allow_op_delay: bool = False
    use_cuda: bool = False
    use_experimental_executor: bool = True
    use_thread_barrier: bool = False
