"""Names that Fluid's modules also answer to: what they import, and what fluidc refuses."""

import functools
import logging
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fluidc.fluid_api.compat.unsupported import DYGRAPH, GPU, IMAGES, INT8, SERVERS, TOOLS, stand_in

# For a module below `fluidc`, the paths of what Fluid imports into it.
BORROWED = {
    "": "dataset.InMemoryDataset dataset.QueueDataset incubate.data_generator incubate.fleet "
    "core._Scope",
    "io": "CompiledProgram Executor Program Variable default_main_program default_startup_program "
    "framework.Parameter global_scope program_guard dataloader.default_collate_fn",
    "layers": "Variable core layer_helper.LayerHelper unique_name",
}
_OTHER_CONTRIB_LAYERS = (
    "fused_elemwise_activation rank_attention search_pyramid_hash tdm_child tdm_sampler tree_conv"
)
# For a module, the names that are stand-ins, by the reason why.
REFUSED = {
    "": {
        DYGRAPH: "BCELoss BatchNorm BilinearTensorProduct Conv2D Conv2DTranspose Conv3D "
        "Conv3DTranspose Dropout Embedding GRUUnit GroupNorm InstanceNorm L1Loss LayerNorm Linear "
        "MSELoss NCE NLLLoss PRelu Pool2D SpectralNorm TreeConv disable_dygraph disable_imperative "
        "enable_imperative ComplexVariable VarBase",
        SERVERS: "DistMultiTrainer HashName MultiTrainer PipelineTrainer RoundRobin TrainerDesc",
        TOOLS: "load_op_library",
    },
    "contrib": {
        IMAGES: "multiclass_nms2",
        SERVERS: "HDFSClient convert_dist_to_sparse_program distributed_batch_reader "
        "load_persistables_for_increment load_persistables_for_inference multi_download "
        "multi_upload",
        TOOLS: "BeamSearchDecoder Compressor InitState QuantizeTranspiler StateCell "
        f"TrainingDecoder op_freq_statistic {_OTHER_CONTRIB_LAYERS}",
    },
    "contrib.layers": {IMAGES: "multiclass_nms2", TOOLS: _OTHER_CONTRIB_LAYERS},
    "core": {
        DYGRAPH: "BackwardStrategy Layer Tracer VarBase",
        GPU: "GpuPassStrategy",
        INT8: "MkldnnQuantizerConfig",
        TOOLS: "BlockDesc Executor Graph OpDesc Operator ParallelExecutor Place ProgramDesc "
        "SelectedRows Variable paddle_tensor_to_bytes",
    },
    "evaluator": {IMAGES: "DetectionMAP"},
    "framework": {DYGRAPH: "ComplexVariable", TOOLS: "load_op_library"},
    "initializer": {IMAGES: "Bilinear BilinearInitializer"},
    "layers": {
        IMAGES: "adaptive_pool3d affine_channel affine_grid anchor_generator bipartite_match "
        "box_clip box_coder box_decoder_and_assign collect_fpn_proposals conv3d conv3d_transpose "
        "deformable_conv deformable_roi_pooling density_prior_box detection_output "
        "distribute_fpn_proposals fsp_matrix generate_mask_labels generate_proposal_labels "
        "generate_proposals grid_sampler image_resize image_resize_short inplace_abn interpolate "
        "iou_similarity locality_aware_nms lrn matrix_nms mean_iou multi_box_head multiclass_nms "
        "pixel_shuffle polygon_box_transform pool3d prior_box prroi_pool psroi_pool random_crop "
        "resize_bilinear resize_nearest resize_trilinear retinanet_detection_output "
        "retinanet_target_assign roi_align roi_perspective_transform roi_pool rpn_target_assign "
        "shuffle_channel similarity_focus space_to_depth ssd_loss target_assign temporal_shift "
        "unfold yolo_box yolov3_loss"
    },
    "metrics": {IMAGES: "DetectionMAP"},
    "optimizer": {
        SERVERS: "DGCMomentumOptimizer PipelineOptimizer",
        TOOLS: "Dpsgd DpsgdOptimizer",
    },
}


def add_further_names() -> None:
    """They are found on demand, and so stay out of `dir` and `import *`."""
    for path in BORROWED.keys() | REFUSED.keys():
        module = sys.modules[f"fluidc.{path}".rstrip(".")]
        vars(module)["__getattr__"] = functools.cache(functools.partial(_find, module, path))


def _find(module: ModuleType, path: str, name: str) -> Any:
    for source in BORROWED.get(path, "").split():
        if source.rpartition(".")[2] == name:
            return operator.attrgetter(source)(sys.modules["fluidc"])
    for reason, names in REFUSED.get(path, {}).items():
        if name in names.split():
            return stand_in(name, reason)
    message = f"module {module.__name__!r} has no attribute {name!r}"
    raise AttributeError(message, name=name, obj=module)


def get_logger(name: str, level: int | str, fmt: str | None = None) -> logging.Logger:
    """`log_helper.get_logger`: a logger that writes to standard error, and not also to the root."""
    logger, handler = logging.getLogger(name), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(fmt))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    return logger


def wrap_decorator(decorator_func: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`wrapped_decorator.wrap_decorator`: a decorator whose results keep name and signature."""
    return lambda function: functools.wraps(function)(decorator_func(function))
