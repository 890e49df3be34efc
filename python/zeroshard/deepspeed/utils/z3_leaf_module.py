"""DeepSpeed's marks for modules in which ranks may do different work.

Here that is allowed in any module. The marks are kept for scripts to read, and change nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

Modules = list[nn.Module]


def z3_leaf_module(model: nn.Module) -> bool:
    """Returns whether the module is marked."""
    return bool(vars(model).get("_z3_leaf"))


def z3_leaf_parameter(model: nn.Parameter) -> bool:
    """Returns whether the parameter was in a marked module when its engine was made."""
    return "ds_z3_leaf_module" in vars(model)


def get_z3_leaf_modules(model: nn.Module) -> Modules:
    """Returns the marked modules."""
    return [each for each in model.modules() if z3_leaf_module(each)]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    """Marks one module, or clears its mark."""
    model._z3_leaf = flag


def _mark(
    model: nn.Module, keys: Iterable[Any], matches: Callable[..., bool], flag: bool
) -> tuple[Modules, list[Any]]:
    """Returns the modules, and the keys that match none."""
    named = list(model.named_modules())
    found = {key: [each for name, each in named if matches(key, name, each)] for key in keys}
    marked = list(dict.fromkeys(each for modules in found.values() for each in modules))
    for each in marked:
        set_z3_leaf_module(each, flag)
    return marked, [key for key, modules in found.items() if not modules]


def _is_of_class(key: type | str, name: str, module: nn.Module) -> bool:
    kind = type(module)
    names = (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
    return isinstance(module, key) if isinstance(key, type) else key in names


def _mark_classes(model: nn.Module, classes: list[Any], flag: bool, needed: bool) -> Modules:
    marked = _mark(model, classes, _is_of_class, flag)[0]
    if needed and not marked:
        raise ValueError(f"No modules of type {classes} found in the model.")
    return marked


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: list[type | str], raise_if_not_found: bool = True
) -> Modules:
    """Marks the modules of these classes, and returns them."""
    return _mark_classes(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: list[type | str], raise_if_not_found: bool = True
) -> Modules:
    """Clears the marks of the modules of these classes, and returns them."""
    return _mark_classes(model, leaf_module_classes, False, raise_if_not_found)


def _checked(result: tuple[Modules, list[str]], needed: bool) -> tuple[Modules, list[str]]:
    if needed and result[1]:
        raise ValueError(f"No modules matching {result[1]} found in the model.")
    return result


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[Modules, list[str]]:
    """Marks the modules of these names. Returns them, and the names that match none."""
    result = _mark(model, module_names, lambda key, name, _: name == key, flag)
    return _checked(result, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: list[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[Modules, list[str]]:
    """Like `set_z3_leaf_modules_by_name`, for the ends of names."""
    result = _mark(model, module_name_suffixes, lambda key, name, _: name.endswith(key), flag)
    return _checked(result, raise_if_not_found)


def apply_config(model: nn.Module, section: Mapping[str, Any]) -> None:
    """Internal. Marks what `zero_optimization.leaf_module` lists, and the leaves' parameters."""

    def listed(key: str) -> list[Any]:
        value = section.get(key) or []
        return [value] if isinstance(value, str) else list(value)

    set_z3_leaf_modules(model, listed("classes"), False)
    set_z3_leaf_modules_by_name(model, listed("names"), True, False)
    set_z3_leaf_modules_by_suffix(model, listed("name_suffixes"), True, False)
    for leaf in get_z3_leaf_modules(model):
        for parameter in leaf.parameters():
            vars(parameter)["ds_z3_leaf_module"] = True
