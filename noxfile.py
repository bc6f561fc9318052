"""The checks. `nox` runs those of CI, `nox -s quick` the quick tests, and `nox -s NAME` any one.

Packages are installed with pip at the versions in poetry.lock, since pip can take a CPU build of torch. The sessions
of tests share one copy of them, and each installs only the projects that it tests.
"""

import os
import re
import sysconfig
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
BACKENDS = ["xnnpack", "nxp", "coreml", "qnn"]
nox.options.sessions = ["lint", "site", "types", "core", *BACKENDS, "integration", "vision"]
nox.options.reuse_venv = "yes"

PLUGINS = [f"plugins/{name}" for name in BACKENDS]
PROJECTS = ("core", *PLUGINS)
ALL_TESTS = [*(f"{path}/tests" for path in PROJECTS), "integration_tests"]
PYTEST = ["pytest", "pytest-xdist", "hypothesis"]
TASKS = ["av", "llguidance", "pillow", "pydantic", "sentence-transformers", "soundfile", "tokenizers", "transformers"]
TASKS += ["jiwer", "pycocotools"]
ONNX = ["onnx", "onnxruntime", "onnxscript"]
TOOLS = ["cmake", "mypy", "poetry-core", "selenium", "tflite-micro"]
# This has Qualcomm's proprietary libraries, without which the tests of QNN are skipped. It exists only for Linux.
QNN_SDK = "onnxruntime-qnn; sys_platform == 'linux' and platform_machine == 'x86_64'"

# PyPI's torchvision needs PyPI's torch of the same release, so these are not in poetry.lock, which admits a CPU build.
VISION = ["torch==2.14.1", "torchvision==0.29.1", "timm", "ultralytics", "pycocotools"]
# The long tests of vision also take models from these.
MORE_VISION = ["diffusers", "kornia", "lightning", "peft", "segmentation-models-pytorch"]


def install(session: nox.Session, *arguments: str, projects: tuple[str, ...] = ()) -> None:
    """Install packages at their locked versions, and the projects of this repository as editable."""
    lock = tomllib.loads(Path("poetry.lock").read_text(encoding="utf-8"))["package"]
    if any(argument.startswith("torch==") for argument in arguments):  # It brings its own libraries for a GPU.
        lock = [package for package in lock if not re.fullmatch("torch|triton|(cuda|nvidia)-.*", package["name"])]
    names = [package["name"] for package in lock]
    # A package locked twice, for two Python versions, is left to pip.
    pins = [f"{p['name']}=={p['version']}" for p in lock if "source" not in p and names.count(p["name"]) == 1]
    folder = Path(session.create_tmp())
    constraints, wanted, installed = folder / "constraints.txt", folder / "wanted.txt", folder / "installed.txt"
    constraints.write_text("\n".join(pins), encoding="utf-8")

    # Pip builds an editable project anew each time, so it is not called again until something has changed.
    definitions = [Path(path, "pyproject.toml").read_text(encoding="utf-8") for path in projects]
    wanted.write_text("\n".join([*arguments, *pins, *definitions]), encoding="utf-8")
    if installed.exists() and installed.read_bytes() == wanted.read_bytes():
        return
    installed.unlink(missing_ok=True)
    # While nothing is published, a plugin finds the core only if both are in one command.
    session.install("--no-compile", "-c", str(constraints), *arguments, *(f"--editable={path}" for path in projects))
    # This is a command, so that `nox --no-install` skips it together with the install.
    session.run_install("python", "-c", "import os, sys; os.replace(*sys.argv[1:])", wanted, installed, log=False)


@nox.session
def packages(session: nox.Session) -> None:
    """Install what the projects and their tests depend on, for the other sessions to share."""
    definitions = [tomllib.loads(Path(path, "pyproject.toml").read_text(encoding="utf-8")) for path in PROJECTS]
    needed = [one for definition in definitions for one in definition["project"]["dependencies"]]
    install(session, *(one for one in needed if not one.startswith("lowerkit")), *PYTEST, *TASKS, *TOOLS, QNN_SDK)


def use_shared_packages(
    session: nox.Session, projects: tuple[str, ...] = PROJECTS, further: Sequence[str] = ()
) -> None:
    """Let the session see what `packages` has installed, and install the projects and further packages beside that."""
    own = Path(session.virtualenv.location)
    shared, mine = (sysconfig.get_paths("venv", {"base": base}) for base in (own.with_name("packages"), own))
    Path(mine["purelib"], "packages.pth").write_text(f"import site; site.addsitedir({shared['purelib']!r})\n", "utf-8")
    session.env["PATH"] = os.pathsep.join([shared["scripts"], os.environ["PATH"]])
    install(session, "--no-build-isolation", *further, projects=projects)


def pytest(session: nox.Session, *args: str, marks: str = "not long") -> None:
    # With work stealing, a worker that has finished takes over the tests that wait behind a long one.
    workers = ["-n", "auto", "--maxprocesses=4", "--dist=worksteal"]
    # Packages are installed uncompiled. If no bytecode were kept, each new process would compile torch again.
    env = {"PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-P", "-m", "pytest", "-q", *workers, "-m", marks, *args, *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the contracts in pyproject.toml on what may import what."""
    install(session, "import-linter", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    # The linter only reads the source, so nothing that the packages need is installed.
    sources = os.pathsep.join(f"{project}/src" for project in PROJECTS)
    session.run("lint-imports", env={"PYTHONPATH": sources})


@nox.session(requires=["packages"])
def types(session: nox.Session) -> None:
    """Mypy, on the source."""
    use_shared_packages(session)
    session.run("python", "-m", "mypy")


@nox.session(requires=["packages"])
def core(session: nox.Session) -> None:
    """The core's tests, with no plugin installed."""
    use_shared_packages(session, ("core",))
    pytest(session, "core/tests")


def backend_session(name: str) -> None:
    def run(session: nox.Session) -> None:
        """One backend's tests, with no other plugin installed."""
        use_shared_packages(session, ("core", f"plugins/{name}"))
        pytest(session, f"plugins/{name}/tests")

    nox.session(run, name=name, requires=["packages"])


for backend in BACKENDS:
    backend_session(backend)


@nox.session(requires=["packages"])
def integration(session: nox.Session) -> None:
    """The tests that need several plugins, transformers or a browser."""
    use_shared_packages(session)
    pytest(session, "integration_tests")


@nox.session(requires=["packages"])
def vision(session: nox.Session) -> None:
    """The tests of models from torchvision, timm and ultralytics, without those that are marked long."""
    use_shared_packages(session, further=VISION)
    pytest(session, "vision_tests")


@nox.session(requires=["packages"])
def libraries(session: nox.Session) -> None:
    """The tests of vision that are marked long: whole models of those libraries, and of five others."""
    use_shared_packages(session, further=[*VISION, *MORE_VISION])
    pytest(session, "vision_tests", marks="long")


@nox.session(requires=["packages"])
def vision_benchmark(session: nox.Session) -> None:
    """One of the scripts in benchmarks/ that need torchvision, timm or ultralytics: `vision` or `anchors`."""
    use_shared_packages(session, further=[*VISION, *ONNX])
    script, *flags = session.posargs or ["vision"]
    env = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "LOWERKIT_CACHE_GB": "0"}
    session.run("python", f"benchmarks/{script}.py", *flags, env=env)


@nox.session(requires=["packages"])
def quick(session: nox.Session) -> None:
    """The tests of all packages, without those that are marked slow or long."""
    use_shared_packages(session)
    pytest(session, *ALL_TESTS, marks="not slow and not long")


@nox.session(requires=["packages"])
def long(session: nox.Session) -> None:
    """The tests that are marked long, which run weekly."""
    use_shared_packages(session)
    pytest(session, *ALL_TESTS, marks="long")


@nox.session(requires=["packages"])
def runtimes(session: nox.Session) -> None:
    """Files on the wheels of ExecuTorch's older releases, which this downloads. `-- table` rewrites their kernels."""
    use_shared_packages(session)
    if session.posargs == ["table"]:
        session.run("python", "runtime_tests/test_kernel_table.py")
    else:
        pytest(session, "runtime_tests", "-n", "0")  # Several processes would each download the wheels.


@nox.session(venv_backend="micromamba")
@nox.parametrize(
    ("python", "wanted"),
    # The newest ExecuTorch declares an older torch than the newest, and Core ML's plugin an older Python than the core.
    [("3.14", "executorch==1.6.*"), ("3.13", "executorch==1.6.*"), ("3.13", "torch==2.16.*")],
    ids=["python", "executorch", "torch"],
)
def newest(session: nox.Session, wanted: str) -> None:
    """The quick tests on the newest Python, ExecuTorch and torch that are declared. Micromamba gets the Python."""
    projects, tests = list(PROJECTS), list(ALL_TESTS)
    if session.python == "3.14":  # The integration tests need all the plugins.
        projects.remove("plugins/coreml")
        tests = [f"{path}/tests" for path in projects]
    tools = ["cmake", "selenium", "tflite-micro>=0.dev0"]
    session.install(wanted, *PYTEST, *TASKS, *tools, *(f"--editable={path}" for path in projects))
    pytest(session, *tests, marks="not slow and not long")


@nox.session(requires=["packages"])
def fuzz(session: nox.Session) -> None:
    """The random-graph tests at length, from a new seed."""
    use_shared_packages(session)
    files = [f"{path}/tests/test_conformance.py" for path in PLUGINS]
    pytest(session, "--hypothesis-profile=long", "-k", "random_graphs", *files, marks="")


@nox.session(requires=["packages"])
def architectures(session: nox.Session) -> None:
    """Lower a tiny model of each architecture, and write the manual's table: `nox -s architectures -- llama vit`."""
    use_shared_packages(session)
    session.run("python", "benchmarks/architectures/sweep.py", *session.posargs)


@nox.session(requires=["packages"])
def speech(session: nox.Session) -> None:
    """Transcribe clips of 1 to 30 seconds with a pretrained wav2vec2. The program espeak-ng must be installed."""
    use_shared_packages(session)
    session.run("python", "benchmarks/architectures/pretrained_speech.py")


@nox.session(requires=["packages"])
def benchmark(session: nox.Session) -> None:
    """One of the scripts in benchmarks/, with its flags: `nox -s benchmark -- compare --tune`."""
    use_shared_packages(session, further=["faster-whisper", "gguf", *ONNX, "scikit-image"])
    script, *flags = session.posargs or ["compare"]
    session.run(
        "python", f"benchmarks/{script}.py", *flags, env={"PYTHONPATH": "test_support", "LOWERKIT_CACHE_GB": "0"}
    )


@nox.session(requires=["packages"])
def docs(session: nox.Session) -> None:
    """Write the manual's tables of ops and listings of graphs, and the list of public names."""
    use_shared_packages(session)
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
@nox.parametrize("backend", BACKENDS)
def installs(session: nox.Session, backend: str, origin: str) -> None:
    """The core and one plugin in an empty environment, used from outside the checkout."""
    projects, folder = ["core", f"plugins/{backend}"], Path(session.create_tmp()).resolve()
    if origin == "wheels":
        session.run("pip", "wheel", "-q", "--no-deps", "-w", str(folder), *(f"./{path}" for path in projects))
        install(session, *map(str, folder.glob("*.whl")))
    else:
        install(session, *(f"git+{Path.cwd().as_uri()}#subdirectory={path}" for path in projects))
    if backend == "qnn":
        install(session, QNN_SDK)
    script = Path("integration_tests/installed.py").resolve()
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        session.run("python", "-P", str(script), backend)
