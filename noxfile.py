"""The checks. `nox` runs the quick ones, `nox -s slow` the rest of CI's tests, and `nox -s NAME` any one.

Packages are installed with pip at the versions in poetry.lock, since pip can take a CPU build of torch.
"""

import os
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.sessions = ["lint", "core", "xnnpack", "nxp", "coreml", "integration", "types"]
nox.options.reuse_venv = "yes"

# With what their tests need.
BACKENDS = {"xnnpack": [], "nxp": ["tflite-micro"], "coreml": ["transformers"]}
PLUGINS = [f"plugins/{name}" for name in BACKENDS]
PYTEST = ["pytest", "pytest-xdist", "hypothesis"]
TASKS = ["av", "pillow", "sentence-transformers", "soundfile", "tokenizers", "transformers"]
INTEGRATION = ["cmake", "selenium", *TASKS]


def install(session: nox.Session, *packages: str, projects: tuple[str, ...] = ()) -> None:
    """Install the packages at their locked versions, and the projects of this repository as editable."""
    lock = tomllib.loads(Path("poetry.lock").read_text(encoding="utf-8"))["package"]
    names = [package["name"] for package in lock]
    # A package locked twice, for two Python versions, is left to pip.
    pins = [f"{p['name']}=={p['version']}" for p in lock if "source" not in p and names.count(p["name"]) == 1]
    folder = Path(session.create_tmp())
    constraints, wanted, installed = folder / "constraints.txt", folder / "wanted.txt", folder / "installed.txt"
    constraints.write_text("\n".join(pins), encoding="utf-8")

    # Pip builds an editable project anew each time, so it is not called again until something has changed.
    definitions = [Path(path, "pyproject.toml").read_text(encoding="utf-8") for path in projects]
    wanted.write_text("\n".join([*packages, *pins, *definitions]), encoding="utf-8")
    if installed.exists() and installed.read_bytes() == wanted.read_bytes():
        return
    installed.unlink(missing_ok=True)
    # While nothing is published, a plugin finds the core only if both are in one command.
    session.install("--no-compile", "-c", str(constraints), *packages, *(f"--editable={path}" for path in projects))
    # This is a command, so that `nox --no-install` skips it together with the install.
    session.run_install("python", "-c", "import os, sys; os.replace(*sys.argv[1:])", wanted, installed, log=False)


def pytest(session: nox.Session, *args: str, marks: str = "not slow and not long") -> None:
    # With work stealing, a worker that has finished takes over the tests that wait behind a long one.
    workers = ["-n", "auto", "--maxprocesses=4", "--dist=worksteal"]
    # Packages are installed uncompiled. If no bytecode were kept, each new process would compile torch again.
    env = {"PYTHONDONTWRITEBYTECODE": None}
    session.run("pytest", "-q", *workers, "-m", marks, *args, *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the contracts in pyproject.toml on what may import what."""
    install(session, "import-linter", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    # The linter only reads the source, so nothing that the packages need is installed.
    sources = os.pathsep.join(f"{project}/src" for project in ("core", *PLUGINS))
    session.run("lint-imports", env={"PYTHONPATH": sources})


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
    """Real models, repair and the command line."""
    install(session, *PYTEST, *INTEGRATION, projects=("core", *PLUGINS))
    pytest(session, "integration_tests")


@nox.session
def slow(session: nox.Session) -> None:
    """The tests that are marked slow, which the sessions above leave out."""
    packages = [package for needed in BACKENDS.values() for package in needed]
    install(session, *PYTEST, *INTEGRATION, *packages, projects=("core", *PLUGINS))
    pytest(session, "core/tests", *(f"{path}/tests" for path in PLUGINS), "integration_tests", marks="slow")


@nox.session
def long(session: nox.Session) -> None:
    """The tests that are marked long, for which CI has no time."""
    install(session, *PYTEST, *INTEGRATION, projects=("core", *PLUGINS))
    pytest(session, "integration_tests", marks="long")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy, on the source."""
    install(session, "mypy", "hypothesis", "pytest", *TASKS, projects=("core", *PLUGINS))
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
        marks="",
    )


@nox.session
def architectures(session: nox.Session) -> None:
    """Lower a tiny model of each architecture, and write the manual's table: `nox -s architectures -- llama vit`."""
    install(session, "pytest", "transformers", projects=("core", *PLUGINS))
    session.run("python", "benchmarks/architectures/sweep.py", *session.posargs)


@nox.session
def speech(session: nox.Session) -> None:
    """Transcribe clips of 1 to 30 seconds with a pretrained wav2vec2. The program espeak-ng must be installed."""
    install(session, "transformers", projects=("core", "plugins/xnnpack"))
    session.run("python", "benchmarks/architectures/pretrained_speech.py")


@nox.session
def benchmark(session: nox.Session) -> None:
    """One of benchmarks, with its flags: `nox -s benchmark -- compare --tune`."""
    install(
        session,
        "faster-whisper",
        "gguf",
        "onnx",
        "onnxruntime",
        "onnxscript",
        "scikit-image",
        "selenium",
        *TASKS,
        projects=("core", *PLUGINS),
    )
    script, *flags = session.posargs or ["compare"]
    session.run("python", f"benchmarks/{script}.py", *flags, env={"PYTHONPATH": "test_support"})


@nox.session
def docs(session: nox.Session) -> None:
    """Write the manual's tables of ops and listings of graphs, and the list of public names."""
    install(session, *PYTEST, projects=("core", *PLUGINS))
    session.run("python", "docs/op_tables.py")
    session.run("python", "docs/walkthrough.py")
    session.run("python", "integration_tests/test_public_names.py")


@nox.session
def site(session: nox.Session) -> None:
    """Build the manual as a site in site/, and fail on a broken link. `nox -s site -- serve` shows it."""
    install(session, "mkdocs-material", "mkdocstrings-python", "ruff")  # Ruff wraps the signatures.
    session.run("mkdocs", *(session.posargs or ["build"]))


@nox.session(reuse_venv=False)
@nox.parametrize("origin", ["wheels", "git"])
@nox.parametrize("backend", list(BACKENDS))
def installs(session: nox.Session, backend: str, origin: str) -> None:
    """The core and one plugin in an empty environment, used from outside the checkout."""
    projects, folder = ["core", f"plugins/{backend}"], Path(session.create_tmp()).resolve()
    if origin == "wheels":
        session.run("pip", "wheel", "-q", "--no-deps", "-w", str(folder), *(f"./{path}" for path in projects))
        install(session, *map(str, folder.glob("*.whl")))
    else:
        install(session, *(f"git+{Path.cwd().as_uri()}#subdirectory={path}" for path in projects))
    script = Path("integration_tests/installed.py").resolve()
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        session.run("python", "-P", str(script), backend)
