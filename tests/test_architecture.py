"""The rules of docs/architecture.md, checked on the source of both packages."""

import ast
import graphlib
import itertools

import pytest

from tests.support.programs import ROOT

# From the bottom up. A part may import itself and those on earlier lines, and no others.
LAYERS = """
    jaxsample._src.types
    jaxsample._src.backend
    jaxsample._src.checks
    jaxsample._src.numerics
    jaxsample._src.inputs
    jaxsample._src.algorithms
    jaxsample._src.sampling
    jaxsample._src.markov jaxsample._src.token_decoding jaxsample.streams jaxsample.estimators
    jaxsample jaxsample._interop
    torch_compat._tuning
    torch_compat._bridge
    torch_compat._sampler_state torch_compat._functional torch_compat.estimators
    torch_compat._iteration torch_compat._trainers
    torch_compat._datasets torch_compat._samplers
    torch_compat
"""
HEIGHTS = {part: n for n, line in enumerate(LAYERS.splitlines()) for part in line.split()}


def modules_of(package):
    paths = sorted(path.relative_to(ROOT) for path in (ROOT / package).rglob("*.py"))
    names = (".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths)
    return {name: (ROOT / path).read_text() for name, path in zip(names, paths, strict=True)}


CORE, TORCH = modules_of("jaxsample"), modules_of("torch_compat")


def nodes_of(source, kind):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kind)]


def imports_of(source):
    """Dotted names, which end in the imported object where there is one."""
    for node in nodes_of(source, ast.Import | ast.ImportFrom):
        prefix = "." * node.level + f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)


def part_of(name):
    return max((part for part in HEIGHTS if f"{name}.".startswith(f"{part}.")), key=len, default="")


def broken_rule(module, imported):
    """Why `module` may not import the name `imported`, or None if it may."""
    own, other, (package, *inner) = part_of(module), part_of(imported), imported.split(".")
    if not package:
        return "a relative import"
    if package == "jax" and "_src" in inner:
        return "JAX's private modules"
    if package in ("torch", "scipy") and own.startswith("jaxsample"):
        return "an optional dependency"
    if own.startswith("torch_compat") and package == "jaxsample":
        is_private = any(name.startswith("_") for name in inner)
        return "past the interop module" if is_private and inner[0] != "_interop" else None
    return "not downwards" if other not in ("", own) and HEIGHTS[other] >= HEIGHTS[own] else None


def test_every_import_keeps_to_the_layers():
    broken = [
        (module, imported, rule)
        for module, source in (CORE | TORCH).items()
        for imported in imports_of(source)
        if (rule := broken_rule(module, imported))
    ]
    assert not broken


@pytest.mark.parametrize(
    ("module", "imported"),
    [
        ("jaxsample._src.backend.sorting", "jaxsample._src.numerics.philox.Seed"),
        ("jaxsample._src.markov.chain", "jaxsample.streams.Stream"),
        ("jaxsample._src.sampling.choice", "jaxsample.categorical"),
        ("jaxsample._interop", "torch_compat.to_jax"),
        ("jaxsample._interop", "torch"),
        ("jaxsample._src.backend.meshes", "jax._src.mesh"),
        ("torch_compat._bridge.dlpack", "torch_compat._samplers.base.Sampler"),
        ("torch_compat._samplers.base", "jaxsample.streams._base.MAX_EPOCH"),
    ],
)
def test_a_wrong_import_is_noticed(module, imported):
    assert broken_rule(module, imported)


def test_every_folder_has_a_layer():
    modules = {*CORE, *TORCH} - {"jaxsample", "jaxsample._src", "torch_compat"}
    assert set(map(part_of, modules)) == set(HEIGHTS) - {"jaxsample", "torch_compat"}


def test_the_modules_of_the_core_import_in_no_cycle():
    modules = set(CORE)
    imported = {
        name: {x if x in CORE else x.rpartition(".")[0] for x in imports_of(CORE[name])} & modules
        for name in modules
    }
    assert set(graphlib.TopologicalSorter(imported).static_order()) == modules


def private_attributes(sources):
    """Those that the sources define, and those that they use on other objects than `self`."""
    defined, used = set(), set()
    for source in sources:
        for node in nodes_of(source, ast.Attribute):
            if isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
            if getattr(node.value, "id", "") not in ("self", "cls"):
                used.add(node.attr)
        for body in itertools.chain(*(node.body for node in nodes_of(source, ast.ClassDef))):
            targets = getattr(body, "targets", [getattr(body, "target", body)])
            defined |= {getattr(body, "name", "")} | {getattr(x, "id", "") for x in targets}
    return [{name for name in names if name[:1] == "_" != name[1:2]} for names in (defined, used)]


def test_torch_compat_touches_no_private_attribute_of_the_core():
    (of_core, _), (_, used) = (private_attributes(x.values()) for x in (CORE, TORCH))
    assert {"_layers", "_with"} <= of_core
    assert used & of_core <= {"_source"}  # which a sharded sampler has too


def test_the_interop_module_exports_only_what_torch_compat_uses():
    from jaxsample import _interop

    imported = itertools.chain(*map(imports_of, TORCH.values()))
    used = {name.rpartition(".")[2] for name in imported if name.startswith("jaxsample._interop.")}
    assert used == set(_interop.__all__)


def test_only_one_module_asks_which_platform_it_is_on():
    asking = [
        module
        for module, source in CORE.items()
        if {"platform_dependent", "default_backend", "platform"}
        & {node.attr for node in nodes_of(source, ast.Attribute)}
    ]
    assert asking == ["jaxsample._src.backend.device_schedules"]
