"""A name with a leading underscore is used only in the package that defines it."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "fluidc"
# Members of named tuples, `sys` and `os`, and our two packages with such names.
EXEMPT = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_exit", "_kernels", "_version"}
# PyTorch's own, which `fluidc.torch` has no public way around.
EXEMPT |= {"_C", "_are_functorch_transforms_active", "_current_level", "_functorch", "_pytree"}
EXEMPT |= {"_len_torch_dispatch_stack", "_flat_weights", "_update_flat_weights", "_schema"}
EXEMPT |= {"_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"}
EXEMPT |= {"_backward_pre_hooks", "_global_backward_hooks", "_global_backward_pre_hooks"}
EXEMPT |= {"_global_forward_hooks", "_global_forward_pre_hooks", "_modules"}
EXEMPT |= {"_get_tracing_state", "_len_torch_function_stack", "_get_function_stack_at"}
EXEMPT |= {"_push_on_torch_dispatch_stack", "_pop_torch_dispatch_stack", "_is_alias_of"}
EXEMPT |= {"_is_fwd_grad_enabled", "_autograd", "_saved_tensors_hooks_is_enabled"}
EXEMPT |= {"_is_mkldnn_bf16_supported", "_lazy_clone", "_data_address", "_storage_Use_Count"}
EXEMPT |= {"_cdata", "_flat_weights_names", "_overloadname", "_op_dk", "_ops", "_dynamo"}
EXEMPT |= {"_dispatch_has_kernel_for_dispatch_key", "_set_grad_enabled", "_is_view"}


def defined_by(node):
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            return name
        case ast.Attribute(ast.Name("self"), name, ast.Store()):
            return name


def used_by(node):
    match node:
        case ast.Attribute(attr=name) | ast.alias(name):
            return name
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
            return name


def test_no_package_uses_the_underscored_names_of_another():
    defined, used = defaultdict(set), []
    for path in SOURCE.rglob("*.py"):
        package = path.relative_to(SOURCE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            defined[package].add(defined_by(node))
            name = used_by(node)
            if name and name.startswith("_") and not name.endswith("__"):
                used.append((package, name, f"{path.name}:{node.lineno}"))
    assert [use for use in used if use[1] not in defined[use[0]] | EXEMPT] == []
