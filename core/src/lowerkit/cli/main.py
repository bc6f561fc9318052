"""The commands and their flags. Each command imports its own code, so that --help need not wait for torch."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lowerkit import files
from lowerkit.cli.output_guard import OutputGuard
from lowerkit.errors import LowerkitError, LowerkitWarning

if TYPE_CHECKING:
    from lowerkit.report import Report

_STATUS_OF_ERROR = 1
_STATUS_OF_GATE = 3
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_TASK_OPTIONS = (
    "top_k",
    "threshold",
    "max_new_tokens",
    "temperature",
    "top_p",
    "seed",
    "language",
    "stop",
    "tools",
    "json_schema",
    "option",
)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_on_device = click.option(
    "--device", metavar="NAME", help="Such as emulated:cortex-a76, ssh:HOST or adb:. Default: this host."
)


class _AbsolutePath(click.Path):
    """A path keeps the meaning that it had when the command began, even if the user's code changes folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return files.make_absolute(os.fsdecode(super().convert(value, param, ctx)))


_PATH = _AbsolutePath(readable=False)


class _Commands(click.Group):
    """This tells each LowerkitError and LowerkitWarning in one line, and drops other warnings."""

    def invoke(self, context: click.Context) -> Any:
        with warnings.catch_warnings(record=True, action="ignore") as caught:
            warnings.simplefilter("always", LowerkitWarning)
            try:
                return super().invoke(context)
            except LowerkitError as error:
                _fail("error", error, _STATUS_OF_ERROR)
            finally:
                for warning in caught or ():
                    click.echo(f"lowerkit: warning: {warning.message}", err=True)


def _fail(kind: str, error: Exception | str, status: int) -> None:
    click.echo(f"lowerkit: {kind}: {' '.join(str(error).split())}", err=True)
    sys.exit(status)


def _show(facts: Any, text: object, as_json: bool, *, on_stderr: bool = False) -> None:
    click.echo(json.dumps(facts, indent=1) if as_json else text, err=on_stderr)


def _divert_prints(is_stdout_taken: bool) -> AbstractContextManager[object]:
    """Send what the user's code and the plugins print to standard error, if standard output is for JSON or a file."""
    return redirect_stdout(sys.stderr) if is_stdout_taken else nullcontext()


@contextmanager
def _pin_dump_folder() -> Iterator[None]:
    """Make LOWERKIT_DUMP absolute, since the user's code runs before `lower` reads it."""
    folder = os.environ.get("LOWERKIT_DUMP")
    if not folder:
        yield
        return
    os.environ["LOWERKIT_DUMP"] = str(files.make_absolute(folder))
    try:
        yield
    finally:
        os.environ["LOWERKIT_DUMP"] = folder


def _read_size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmg]i?|)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is no size, such as 500kB or 20MB")
    return float(match[1]) * _UNITS[match[2]]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="lowerkit")
def main() -> None:
    """Turn a PyTorch model into a verified ExecuTorch .pte.

    The exit status is 0 for success, 1 for an error, 2 for wrong usage, and 3 for a program that is not written
    because it is wrong or fails the gate.
    """


@main.command()
@click.argument("source")
@click.option("-o", "--output", type=_PATH, required=True, help="The .pte to write.")
@click.option("--task", metavar="NAME", help="auto, or such as embedding: a file that takes text, an image or audio.")
@click.option("--weights", type=_PATH, help="Write the weights to this .ptd instead.")
@click.option(
    "-b", "--backend", "backends", multiple=True, metavar="NAME[:KEY=VALUE,...]", help="In order. Default: xnnpack."
)
@click.option("--inputs", type=_PATH, help="Example inputs by name, as .npz or .safetensors.")
@click.option(
    "--dynamic", multiple=True, metavar="INPUTS:AXIS=[MIN..]MAX", help="One dynamic dim, such as 'ids,mask:1=512'."
)
@click.option("--allow-pickle", is_flag=True, help="Let a .pt2 or .pt that you trust run the code of its pickles.")
@click.option("--static", is_flag=True, help="Give a Hugging Face text encoder no dynamic dims.")
@click.option("--max-length", type=click.IntRange(3), help="The most tokens, for a Hugging Face model.")
@click.option("--max-side", type=int, metavar="PIXELS", help="The longest side of an image, for a task.")
@click.option("--max-seconds", type=float, help="The longest clip in one call, for a task.")
@click.option("--camera", metavar="FORMAT[:KEY=VALUE,...]", help="A task's frames, such as 'nv21:rotation=any'.")
@click.option("-q", "--quantize", metavar="MODE", help="int8, w8a16, int8-dynamic, int4, fp16, or auto.")
@click.option(
    "--method-backend", "method_backends", multiple=True, metavar="METHOD=NAME", help="As -b, for one method of a task."
)
@click.option(
    "--method-quantize", "method_modes", multiple=True, metavar="METHOD=MODE", help="As -q, or float, for one of those."
)
@click.option("--calibration", type=_PATH, help="Typical inputs: arrays, or for a task a .txt or a folder.")
@click.option("--min-sqnr", type=float, metavar="DB", help="Keep layers in higher precision until this is met.")
@click.option("--max-kl", type=float, metavar="NATS", help="The same, for the KL divergence of logits.")
@click.option("--validation", type=_PATH, help="For a task: data as `evaluate` takes it. The report leads with it.")
@click.option("--max-drop", type=float, metavar="POINTS", help="The most that the task's measure may lose on that.")
@click.option("--pictures", type=click.IntRange(0), default=0, help="Put this many of its inputs into the report.")
@click.option("--rounding", metavar="best|nearest", help="nearest is quick, and uses no data. Default: best.")
@click.option("--verify/--no-verify", default=True, help="Whether to compare with PyTorch.")
@_on_device
@click.option("--runtime", metavar="RELEASE", help="The oldest ExecuTorch that must load the file. Default: 1.4.")
@click.option("--report", "reports", type=_PATH, multiple=True, help="Save the report as .json or .html.")
@click.option("--profile", "profiles", is_flag=True, help="Time each method, for the report.")
@click.option("--no-fallbacks", is_flag=True, help="Gate: no op may run outside the delegates.")
@click.option("--allow-fallback", "allowed", multiple=True, metavar="NAME", help="Gate: only these ops or modules may.")
@click.option("--max-size", type=_read_size, metavar="SIZE", help="Gate: such as 20MB. -q auto keeps within it.")
@click.option("--max-error", type=click.FloatRange(0), help="Gate: as a share of an output's largest value.")
@_as_json
def lower(
    output: Path,
    weights: Path | None,
    reports: Sequence[Path],
    profiles: bool,
    no_fallbacks: bool,
    allowed: Sequence[str],
    max_size: float | None,
    max_error: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Lower SOURCE: a .pt2, FILE.py:FUNCTION, a Hugging Face name or folder, or with --task a .pt such as YOLO's.

    The function returns a model, a model and its inputs, or a task. Use only files that you trust: a .pt2 or .pt runs
    no pickled code without --allow-pickle, but torch evaluates the size expressions of a .pt2. Code from a model hub is
    never run, and input files are never unpickled.

    If the program's results are wrong or noise, or it fails the gate, the reports are written and the .pte is not.
    """
    guard = OutputGuard([output, weights, *reports])
    for path in reports:
        if path.suffix.lower() not in (".json", ".html"):
            raise LowerkitError(f"a report is saved as .json or .html, not as {path.name}")
    guard.protect_all_but_earlier_outputs()
    from lowerkit.cli.calling import add_profiles
    from lowerkit.cli.lower import Flags, lower_source

    with _divert_prints(as_json or guard.takes_stdout), _pin_dump_folder():
        program = lower_source(Flags(max_size=max_size, **flags))
        report = add_profiles(program, flags["device"]) if profiles else program.report
    refusal = _find_refusal(report, allowed if allowed or no_fallbacks else None, max_size, max_error)
    report = report if refusal else report._amend(file=output.name)
    for path in reports:
        if path.suffix.lower() == ".html":
            report.to_html(path)
        else:
            files.write({path: json.dumps(report.to_dict(), indent=1).encode()})
    _show(report.to_dict(), report, as_json, on_stderr=guard.takes_stdout)
    if refusal:
        _fail("gate failed", f"{refusal}. {output.name} was not written", _STATUS_OF_GATE)
    program.save(output, weights=weights)


def _find_refusal(
    report: "Report", allowed_fallbacks: Sequence[str] | None, max_size: float | None, max_error: float | None
) -> str:
    """Return why the program must not be written, if its results are wrong or it breaks a bound of the user's."""
    from lowerkit.report.verdict import judge

    reasons = [finding.what.rstrip(".") for finding in judge(report.to_dict()).findings if finding.is_wrong]
    try:
        report.check(allowed_fallbacks=allowed_fallbacks, max_bytes=max_size, max_error=max_error)
    except LowerkitError as breach:
        reasons.append(str(breach))
    return "; ".join(reasons)


@main.command()
@click.argument("program", type=_PATH)
@_as_json
def inspect(program: Path, as_json: bool) -> None:
    """Show the task, methods, delegates, sizes and kernels of any .pte."""
    from lowerkit.cli.inspection import describe_program, format_description

    facts = describe_program(program)
    _show(facts, format_description(facts), as_json)


def _add_call_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that `run` and `bench` share. The help lists them from the last to the first."""
    for flag in (
        _as_json,
        click.option("--threads", type=click.IntRange(1), help="Default: the runtime's choice."),
        click.option("--weights", type=_PATH, help="Its .ptd, if it has one."),
        click.option("--size", "sizes", multiple=True, metavar="DIM=N", help="Of a dynamic dim in made-up inputs."),
        click.option("--inputs", type=_PATH, help="By name, as .npz or .safetensors. Default: made up."),
        click.option("-m", "--method", help="Default: forward, or else the first."),
        click.argument("program", type=_PATH),
    ):
        command = flag(command)
    return command


@main.command()
@_add_call_flags
@click.argument("given", nargs=-1, metavar="[INPUT]...")
@click.option("-o", "--output", type=_PATH, help="Save the result as .npz, .safetensors, .png, .srt, .vtt or .wav.")
@click.option(
    "--top-k",
    type=int,
    help="For a classifier: how many labels to show (default: 5). For sampling: how many tokens to draw from.",
)
@click.option("--threshold", type=float, help="For a detector: the least score. Default: the file's own.")
@click.option("--max-new-tokens", type=int, help="For a model that writes text.")
@click.option(
    "--temperature",
    type=float,
    help="Sample the text, or with 0 take the likeliest token. Default: as the checkpoint says.",
)
@click.option("--top-p", type=float, help="Sample only from the likeliest tokens that make up this share.")
@click.option("--seed", type=int, help="For sampling.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End the text before this string. It may be repeated.")
@click.option("--tools", type=_PATH, help="For a chat model: a JSON file with the list of tools that it may call.")
@click.option("--json-schema", type=_PATH, help="A file with the JSON schema that the text must fit.")
@click.option("--language", help="Of speech, such as de or German, or to translate into, such as deu_Latn.")
@click.option(
    "--option",
    multiple=True,
    metavar="NAME=VALUE",
    help="Any other option of the task, such as enable_thinking=false. VALUE is JSON or a word.",
)
def run(as_json: bool, given: Sequence[str], output: Path | None, **flags: Any) -> None:
    """Do the task of a .pte on INPUT, or call a method of any .pte once.

    INPUT is a text, a .txt or .md file, - for standard input, or the path of an image or a recording. A chat model
    without one holds a conversation.
    """
    guard = OutputGuard([output])
    guard.protect(flags["program"], flags["weights"], flags["inputs"], flags["tools"], flags["json_schema"])
    options = {name: value for name in _TASK_OPTIONS if (value := flags.pop(name)) not in (None, ())}
    takes_tensors = flags["method"] or flags["inputs"] or flags["sizes"]
    if takes_tensors and (given or options):
        raise LowerkitError(
            "--method, --inputs and --size call a method on tensors, and go with no INPUT or its options"
        )
    from lowerkit.cli.calling import MethodCall, has_task

    text: str | None
    with _divert_prints(as_json or guard.takes_stdout):
        if given or options or (not takes_tensors and has_task(flags["program"])):
            from lowerkit.cli.running_a_task import TaskCall

            call = TaskCall(flags["program"], flags["threads"], flags["weights"], options)
            facts, text = call.run(given, output, as_json=as_json)
        else:
            facts, text = MethodCall(**flags).run(output)
    if as_json or text is not None:
        _show(facts, text, as_json, on_stderr=guard.takes_stdout)


@main.command()
@click.argument("program", type=_PATH)
@click.argument("data", type=_PATH)
@click.option("--reference", metavar="SOURCE", help="The float model: a .pte, or what `lower --task` takes.")
@click.option("--allow-pickle", is_flag=True, help="Let a reference that you trust run the code of its pickles.")
@click.option("--max-drop", type=click.FloatRange(0), metavar="POINTS", help="Gate: the most that it may be worse.")
@click.option("--html", type=_PATH, help="Save the result as a page.")
@click.option(
    "--pictures", type=click.IntRange(0), default=0, help="Show this many inputs that differ most. Default: 0."
)
@click.option("--option", multiple=True, metavar="NAME=VALUE", help="An option of the task, such as language=de.")
@click.option("--weights", type=_PATH, help="Its .ptd, if it has one.")
@click.option("--threads", type=click.IntRange(1), help="Default: the runtime's choice.")
@_as_json
def evaluate(max_drop: float | None, html: Path | None, as_json: bool, **flags: Any) -> None:
    """Give a task's own measure on DATA: top-1 and top-5, mAP, mIoU, word error rate or perplexity.

    DATA is a folder with a folder for each class, COCO's .json, YOLO's .yaml, a folder of images and masks or of
    recordings and transcripts, a table, or a text. With --reference it also gives the change from the float model, and
    for data without labels the agreement with it.
    """
    if max_drop is not None and not flags["reference"]:
        raise click.UsageError("--max-drop needs --reference.")
    if flags["pictures"] and not (html or as_json):
        raise click.UsageError("--pictures needs --html or --json.")
    guard = OutputGuard([html])
    guard.protect(flags["program"], flags["weights"], flags["data"], flags["reference"])
    if html and html.suffix.lower() != ".html" and html.is_file() and not guard.takes_stdout:  # It may be of the data.
        raise LowerkitError(f"cannot save {html}: it is no page, and the command may read it")
    from lowerkit.cli.evaluation import evaluate_file
    from lowerkit.report.evaluation import describe_missed_bound

    with _divert_prints(as_json or guard.takes_stdout):
        result = evaluate_file(**flags)
    if html:
        result.to_html(html)
    facts = result.to_dict() | {"max_drop": max_drop}
    _show(facts, result, as_json, on_stderr=guard.takes_stdout)
    if max_drop is not None and (missed := describe_missed_bound(facts)):
        _fail("gate failed", missed, _STATUS_OF_GATE)


@main.command()
@click.argument("program", type=_PATH)
@click.option(
    "-o", "--output", type=_PATH, metavar="FOLDER", help="It is made if need be. With --code: a folder or a file."
)
@click.option("--code", type=click.Choice(["kotlin", "swift", "cpp"]), help="Write a typed wrapper of any .pte.")
@click.option("--package", metavar="NAME", help="Of a Kotlin wrapper, such as com.example.app.")
@click.option("--force", is_flag=True, help="Replace files that are there.")
@_as_json
def extract(
    program: Path, output: Path | None, code: str | None, package: str | None, force: bool, as_json: bool
) -> None:
    """Write a wrapper for an app, or the files that other runners read.

    With --code, write one source file with a class that calls the .pte, by default into the current folder. The class
    is named after the .pte, or after the file that -o names.

    Without it, write the tokenizer, chat template, labels and settings of a task's .pte, for ExecuTorch's runners and
    react-native-executorch. A warning says if ExecuTorch's C++ tokenizer would fail on them or give other ids.
    """
    from lowerkit.cli.extraction import extract_code, extract_files

    if code:
        paths = [
            str(extract_code(program, code, output or files.make_absolute("."), package=package, overwrites=force))
        ]
    elif output and package is None:
        paths = [str(path) for path in extract_files(program, output, overwrites=force)]
    else:
        raise click.UsageError("--package is only for --code kotlin." if output else "Give -o FOLDER, or --code.")
    _show(paths, "\n".join(paths), as_json)


@main.command()
@_add_call_flags
@click.option("--report", type=_PATH, help="Its report as .json, to name modules and rank fallbacks.")
@click.option("--html", type=_PATH, help="Save that report as a page, with these times in it.")
@_on_device
def bench(as_json: bool, report: Path | None, html: Path | None, device: str | None, **flags: Any) -> None:
    """Measure a method of any .pte and each step of it, on this host or on a device."""
    if html and not report:
        raise LowerkitError("--html needs the program's report: give its .json as --report")
    guard = OutputGuard([html])
    guard.protect(flags["program"], flags["weights"], flags["inputs"], report)
    from lowerkit.cli.calling import MethodCall

    with _divert_prints(as_json or guard.takes_stdout):
        profile = MethodCall(**flags).profile(report, device, html)
    _show(profile.to_dict(), profile, as_json, on_stderr=guard.takes_stdout)


@main.command()
@_as_json
def backends(as_json: bool) -> None:
    """List the installed backends, and how each runs on this host."""
    from lowerkit.cli.plugins import describe_plugins, format_plugins

    with _divert_prints(as_json):
        rows = describe_plugins()
    _show(rows, format_plugins(rows), as_json)
