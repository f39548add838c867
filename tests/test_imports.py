"""Imports run one way, and each kind of process loads only what it needs."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["protocols", "memory_hierarchy", "actors", "cluster"]
MODELS = {"torch", "transformers", "peft", "sentence_transformers"}
SERVICES = {"ray", "redis", "faiss"}
INPUT_AND_OUTPUT = {"os", "io", "pathlib", "shutil", "socket", "sqlite3", "subprocess", "tempfile", "urllib", "http"}


def get_module_name(file):
    return ".".join(("latenthive", *file.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")


FILES = {get_module_name(file): file for layer in LAYERS for file in sorted((ROOT / layer).rglob("*.py"))}


def iter_import_statements(node, eager):
    """Import statements. The eager ones are those that run when the module is imported."""
    for child in ast.iter_child_nodes(node):
        is_deferred = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) or (
            isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)
        )
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not (eager and is_deferred):
            yield from iter_import_statements(child, eager)


def get_imports(module, eager=False):
    """Our modules by their full names, and others' by their top-level package."""
    file = FILES[module]
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = set()
    for statement in iter_import_statements(ast.parse(file.read_text()), eager):
        if isinstance(statement, ast.Import):
            names.update(alias.name.partition(".")[0] for alias in statement.names)
        elif not statement.level:
            names.add(statement.module.partition(".")[0])
        else:
            source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            names.update({source} | {f"{source}.{alias.name}" for alias in statement.names} & FILES.keys())
    return names


ALL_IMPORTS = {module: get_imports(module) for module in FILES}
EAGER_IMPORTS = {module: get_imports(module, eager=True) for module in FILES}


def trace_imports(module):
    """Maps each module that importing `module` loads to an import chain that leads to it."""
    chains, queue = {module: module}, [module]
    for name in queue:
        if name in FILES:
            for dependency in sorted((EAGER_IMPORTS[name] | {name.rpartition(".")[0]}) - chains.keys()):
                chains[dependency] = f"{chains[name]} -> {dependency}"
                queue.append(dependency)
    return chains


def list_modules(*prefixes):
    modules = [name for name in FILES if f"{name}.".startswith(tuple(f"latenthive.{prefix}." for prefix in prefixes))]
    assert modules, f"nothing is under {prefixes}"
    return modules


def find_forbidden_imports(modules, forbidden_modules):
    return [chain for module in modules for name, chain in trace_imports(module).items() if name in forbidden_modules]


def test_import_parser_finds_direct_transitive_and_deferred_imports():
    start = "latenthive.cluster.services.start"
    assert "ray" in ALL_IMPORTS[start] - EAGER_IMPORTS[start]
    assert find_forbidden_imports([start], {"psutil"})


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_are_relative_and_never_from_higher_layers(layer):
    higher_layers = tuple(f"latenthive.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    violations = [
        (module, name)
        for module in list_modules(layer)
        for name in ALL_IMPORTS[module]
        if name.startswith(higher_layers) or name in ("latenthive", *LAYERS)
    ]
    assert not violations


@pytest.mark.parametrize(
    ("layer", "forbidden_modules"), [("protocols", MODELS | SERVICES | INPUT_AND_OUTPUT), ("memory_hierarchy", {"ray"})]
)
def test_lower_layers_import_no_forbidden_library(layer, forbidden_modules):
    assert not [(module, name) for module in list_modules(layer) for name in ALL_IMPORTS[module] & forbidden_modules]


def test_model_modules_load_without_ray_redis_or_faiss():
    assert not find_forbidden_imports(
        list_modules("actors.engine", "actors.lmpo", "memory_hierarchy.composer"), SERVICES
    )


def test_agents_and_the_driver_load_neither_torch_nor_faiss():
    packages = (
        "actors.runtime.rpc",
        "actors.teams",
        "actors.tasks",
        "memory_hierarchy.cache",
        "memory_hierarchy.designs",
    )
    assert not find_forbidden_imports(list_modules("cluster", *packages), MODELS | {"faiss"})


def test_shards_do_not_load_torch():
    assert not find_forbidden_imports(list_modules("memory_hierarchy.bank"), MODELS)


def test_packages_settings_and_commands_load_no_model_or_service_library():
    lightweight_modules = [name for name, file in FILES.items() if file.name in ("__init__.py", "settings.py")]
    assert not find_forbidden_imports(lightweight_modules + list_modules("cluster.commands"), MODELS | SERVICES)


def test_driver_dependencies_load_neither_torch_nor_faiss():
    program = "import sys; [__import__(name) for name in sys.argv[1:]]; print(*sys.modules)"
    modules = [
        name for name in list_modules("cluster", "actors.teams", "actors.tasks") if not name.endswith("__main__")
    ]
    result = subprocess.run([sys.executable, "-P", "-c", program, *modules], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not set(result.stdout.split()) & (MODELS | {"faiss"})


def test_no_import_cycle_even_under_type_checking_or_inside_functions():
    # A package's own submodules are left out, since `from . import module` names the package too.
    graph = {
        module: {name for name in ALL_IMPORTS[module] if name in FILES and not module.startswith(f"{name}.")}
        for module in FILES
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
