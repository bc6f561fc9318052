"""The checks. `nox` runs the quick ones, and `nox -s NAME` any one.

Packages are installed with pip at the versions in poetry.lock, since pip can take a CPU build of torch.
"""

import tomllib
from pathlib import Path

import nox

nox.options.sessions = ["lint", "core", "xnnpack", "nxp", "coreml", "integration", "types"]
nox.options.reuse_venv = "yes"

# With what their tests need.
BACKENDS = {"xnnpack": [], "nxp": ["tflite-micro"], "coreml": []}
PLUGINS = [f"plugins/{name}" for name in BACKENDS]
PYTEST = ["pytest", "pytest-xdist", "hypothesis"]


def install(session: nox.Session, *packages: str, projects: tuple[str, ...] = ()) -> None:
    lock = tomllib.loads(Path("poetry.lock").read_text(encoding="utf-8"))["package"]
    names = [package["name"] for package in lock]
    # A package locked twice, for two Python versions, is left to pip.
    pins = [f"{p['name']}=={p['version']}" for p in lock if "source" not in p and names.count(p["name"]) == 1]
    constraints = Path(session.create_tmp(), "constraints.txt")
    constraints.write_text("\n".join(pins), encoding="utf-8")
    # While nothing is published, a plugin finds the core only if both are in one command.
    session.install("--no-compile", "-c", str(constraints), *packages, *(f"--editable={path}" for path in projects))


def pytest(session: nox.Session, *args: str) -> None:
    session.run("pytest", "-q", "-n", "auto", "--maxprocesses=4", *args, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff, on all code."""
    install(session, "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def core(session: nox.Session) -> None:
    """The core's tests, with no plugin installed."""
    install(session, *PYTEST, projects=("core",))
    pytest(session, "core/tests")


def backend_session(name: str) -> None:
    def run(session: nox.Session) -> None:
        """One backend's tests, with only the core and that plugin installed."""
        install(session, *PYTEST, *BACKENDS[name], projects=("core", f"plugins/{name}"))
        pytest(session, f"plugins/{name}/tests")

    nox.session(run, name=name)


for backend in BACKENDS:
    backend_session(backend)


@nox.session
def integration(session: nox.Session) -> None:
    """Real models, repair, the wheels and the manual's examples."""
    install(session, *PYTEST, "transformers", projects=("core", *PLUGINS))
    pytest(session, "integration_tests")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy, on the source."""
    install(session, "mypy", projects=("core", *PLUGINS))
    session.run("mypy")


@nox.session
def fuzz(session: nox.Session) -> None:
    """The random-graph tests at length, from a new seed."""
    install(session, *PYTEST, projects=("core", *PLUGINS))
    pytest(
        session,
        "--hypothesis-profile=long",
        "-k",
        "random_graphs",
        *(f"{p}/tests/test_conformance.py" for p in PLUGINS),
    )


@nox.session
def benchmark(session: nox.Session) -> None:
    """lowerkit beside ExecuTorch's own recipe and ONNX Runtime."""
    install(session, "transformers", "onnx", "onnxruntime", "onnxscript", projects=("core", *PLUGINS))
    session.run("python", "integration_tests/benchmarks/compare.py", *session.posargs)
