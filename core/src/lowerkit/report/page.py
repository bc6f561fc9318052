"""The report as a web page. Its tables are made here, and the script in the page sorts them and draws the graph."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2

from lowerkit.files import AnyPath, write
from lowerkit.report import evaluation, reading, text
from lowerkit.report.agreement import describe_agreement, find_other_device, name_reference, was_compared
from lowerkit.report.fallbacks import describe_checks, list_fallbacks, sum_up_harmless
from lowerkit.report.oldest_runtime import describe_oldest_runtime
from lowerkit.report.reading import HOST, PORTABLE, Facts
from lowerkit.report.tables.checks import list_checks, list_demotions
from lowerkit.report.tables.fallbacks import tabulate_fallbacks
from lowerkit.report.tables.sensitivity import list_sensitivities, list_widened
from lowerkit.report.tables.sizes import list_sizes
from lowerkit.report.tables.times import list_times
from lowerkit.report.verdict import judge
from lowerkit.wording import cost, counted, in_bytes, in_flops, in_percent, why_not

# A backend's colour follows from its name alone, so it is the same in every report. Orange is kept for the fallbacks.
_COLOURS = ("#9a5fd6", "#0f9d9a", "#2e9e4f", "#d6509f", "#8a9a01", "#2f7de1", "#7d8a99")
_PORTABLE_COLOUR = "#d97706"
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("lowerkit.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def choose_colour(backend: str) -> str:
    return _PORTABLE_COLOUR if backend == PORTABLE else _COLOURS[zlib.crc32(backend.encode()) % len(_COLOURS)]


def save_page(html: str, path: AnyPath | None) -> str:
    """Return the page, and write it to the path if there is one."""
    if path is not None:
        write({path: html.encode(errors="replace")})  # The name of a file need not be valid Unicode.
    return html


def make_page(facts: Facts) -> str:
    methods, fallbacks = list(reading.count_flops(facts)), list_fallbacks(facts)
    harmless = [one for one in fallbacks if not one.matters]
    # Some lines are worded for each choice of the switch, with None for all methods.
    choices = [None, *methods] if len(methods) > 1 else [None]
    backends = list(dict.fromkeys(op["backend"] for op in facts["ops"]))
    return _PAGES.get_template("report.html").render(
        facts=facts,
        verdict=judge(facts),
        evaluation=facts["evaluation"],
        words=evaluation,
        model=facts["model"] or "A model",
        methods=methods,
        choices=choices,
        figures=list(_list_figures(facts)),
        reference=name_reference(facts, facts["methods"]),
        device=find_other_device(facts),
        runtime=describe_oldest_runtime(facts["oldest_runtime"], facts["verification"]["runtime"]),
        agreement={method: describe_agreement(facts, method) for method in choices},
        compared=[method for method in methods if was_compared(facts, method)],
        calls=Counter((call["method"], call["label"]) for call in facts["verification"]["inputs"]),
        checks=list_checks(facts),
        demotions=list_demotions(facts),
        profiles={method: _describe_profile(profile) for method, profile in reading.read_profiles(facts).items()},
        times=list_times(facts),
        sizes=list_sizes(facts),
        sensitivities=list_sensitivities(facts),
        widened=list_widened(facts),
        costly=tabulate_fallbacks([one for one in fallbacks if one.matters], has_next_steps=True),
        harmless=tabulate_fallbacks(harmless, has_next_steps=False),
        harmless_lines={
            method: sum_up_harmless(own)
            for method in choices
            if (own := [one for one in harmless if method in (None, one.method)])
        },
        check_lines={method: line for method in choices if (line := describe_checks(facts, method))},
        signatures={name: text.describe_method(name, method) for name, method in facts["methods"].items()},
        whole_text=text.make_text(facts),
        colour=choose_colour,
        graph={
            "ops": [_describe_op(op, methods, _describe_time(facts, op)) for op in facts["ops"]],
            "methods": methods,
            "colours": {backend: choose_colour(backend) for backend in backends},
        },
    )


def make_evaluation_page(facts: Mapping[str, Any]) -> str:
    return _PAGES.get_template("evaluation.html").render(evaluation=facts, words=evaluation)


def _list_figures(facts: Facts) -> Iterator[tuple[str | None, str, str]]:
    """Yield the method, the label and the value of each figure at the top."""
    yield None, "File", in_bytes(facts["size_bytes"])
    methods = reading.count_flops(facts)
    for method, flops in methods.items():
        of_method = f" of {method}" if len(methods) > 1 else ""
        if profile := reading.read_profiles(facts).get(method):
            yield (
                method,
                f"A call{of_method}{reading.describe_profiled_sizes(profile)}{_qualify(profile)}",
                reading.describe_call_cost(profile),
            )
        else:
            yield method, f"Arithmetic{of_method}", in_flops(flops)
        delegated = sum(op["flops"] for op in facts["ops"] if op["method"] == method and op["backend"] != PORTABLE)
        yield method, f"Delegated{of_method.replace(' of ', ' in ', 1)}", in_percent(delegated / (flops or 1))
        yield method, f"Planned memory{of_method}", in_bytes(facts["methods"][method]["arena_bytes"])


def _qualify(profile: Mapping[str, Any]) -> str:
    """Return what must follow a cost that no real device has shown."""
    if profile["simulated"]:
        return ", simulated"
    return ", emulated" if reading.read_unit(profile) == "instructions" else ""


def _describe_profile(profile: Mapping[str, Any]) -> str:
    where, sizes = (
        "the host" if profile["device"] == HOST else profile["device"],
        reading.describe_profiled_sizes(profile),
    )
    call = f"A call of {profile['method']}{sizes} on {where} takes {reading.describe_call_cost(profile)}"
    if reading.read_unit(profile) == "instructions":
        sentences = [f"{call}.", "That is a count, and no time."]
    else:
        sentences = [f"{call}, as the median of {counted(profile['calls'], 'call')}."]
    if profile["simulated"]:
        sentences.append("A delegate was simulated, so these times say nothing of a device.")
    sentences.append("The steps were traced in other calls, and are scaled down to this one if those took longer.")
    if sizes and "flops" in profile:
        sentences.append(f"The arithmetic is counted{sizes} too.")
    elif sizes:
        sentences.append("The arithmetic is counted at the example's sizes, which may be others.")
    return " ".join(sentences)


def _describe_time(facts: Facts, op: Mapping[str, Any]) -> str:
    """A delegate's ops are timed only together."""
    if not (profile := reading.read_profiles(facts).get(op["method"])):
        return ""
    is_alone, unit = op["partition"] is None, reading.read_unit(profile)
    instruction = (op if is_alone else facts["partitions"][op["partition"]])["instruction"]
    step = next((step for step in profile["steps"] if step["instruction"] == instruction), None)
    return (
        f"{cost(step[unit], unit)}{'' if is_alone else ' for its whole partition'}{_qualify(profile)}" if step else ""
    )


def _describe_op(op: Mapping[str, Any], methods: list[str], time: str) -> dict[str, Any]:
    """Return what the graph shows of an op. What is empty is left out, since a large model has thousands."""
    name, users_op = reading.shorten_op(op["op"]), reading.name_users_op(op)
    described = {
        "name": name,
        "op": op["op"],
        "partOf": users_op if users_op != name else "",
        "module": op["module"],
        "source": op["source"],
        "backend": op["backend"],
        "why": why_not(op) if op["backend"] == PORTABLE or op["reasons"] else "",
        "precision": op["precision"],
        "results": ", ".join(map(reading.describe_tensor, op["results"])),
        "operands": [f"{one['name']} {reading.describe_tensor(one)}" for one in op["operands"]],
        "time": time,
        "flops": op["flops"],
        "bytes": op["weight_bytes"],
        "reads": op["reads"],
    }
    always = {"method": methods.index(op["method"]), "partition": op["partition"]}
    return {key: value for key, value in described.items() if value} | always
