"""Loads the JSON of a report. That of an earlier release is upgraded here, so all other code reads one form."""

import re
from collections.abc import Mapping
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.report.profiles import fit_steps_to_call
from lowerkit.report.reading import HOST, Facts
from lowerkit.report.verdict import USELESS_SQNR

# A release may add fields. Only one that changes or removes a field raises this.
REPORT_VERSION = 1
# Every report of this version has these fields.
_FIELDS = (
    "size_bytes simulation_only delegated_share methods ops partitions preserve verification quantization tuning notes"
).split()
# Before a report had `requirements`, they were the notes that start like this.
_REQUIREMENT = re.compile(r"[\w. ]+ needs ")
# Before a decline had a kind, lowerkit wrote these words for the kinds that are a backend's fault.
_WORDS_OF_FAULTS = {"demoted": "demoted by verification", "bug": "a bug in the backend"}


def upgrade(facts: Any) -> dict[str, Any]:
    """Return the report with the fields that its release did not write. What it cannot tell is None or empty."""
    _require_known_version(facts)
    try:
        return _upgrade_fields(facts)
    except (LookupError, TypeError, AttributeError) as error:
        raise LowerkitError(f"this is not a report of lowerkit, or a damaged one: {error!r}") from error


def _require_known_version(facts: Any) -> None:
    """Refuse anything but a report of the known version, since the fields of another may mean something else."""
    if not isinstance(facts, Mapping):
        raise LowerkitError(f"a report is made from the dict that to_dict() returns, not from {type(facts).__name__}")
    if "version" not in facts:
        raise LowerkitError("this is not a report of lowerkit: it has no version")
    version = facts["version"]
    if type(version) is not int or version != REPORT_VERSION:
        advice = ". Upgrade lowerkit" if type(version) is int and version > REPORT_VERSION else ""
        raise LowerkitError(
            f"the report has version {version!r}, and this lowerkit reads only version {REPORT_VERSION}{advice}"
        )
    if missing := [field for field in _FIELDS if field not in facts]:
        raise LowerkitError(f"this is not a report of lowerkit, or only part of one: it lacks {', '.join(missing)}")


def _upgrade_fields(facts: Facts) -> dict[str, Any]:
    upgraded = _with_defaults(
        facts,
        model=None,
        file="",  # None would say that the program had not been saved.
        versions={},
        oldest_runtime=None,
        sha256=None,
        requirements=[note for note in facts["notes"] if _REQUIREMENT.match(note)],
        warnings=[],
        share_state=None,
        checks_shared_state=False,
        timings={},
        task=None,
        evaluation=None,
    )
    upgraded["ops"] = [_upgrade_op(op, index) for index, op in enumerate(facts["ops"])]
    upgraded["verification"] = _upgrade_verification(facts["verification"])
    upgraded["quantization"] = {method: _upgrade_quantization(one) for method, one in facts["quantization"].items()}
    if upgraded["task"]:
        upgraded["task"] = _with_defaults(facts["task"], reference="transformers", app=None)
    if "profiles" in facts:  # Steps used to be stored as they were traced.
        upgraded["profiles"] = {method: fit_steps_to_call(one) for method, one in facts["profiles"].items()}
    return upgraded


def _upgrade_op(op: Mapping[str, Any], index: int) -> dict[str, Any]:
    kinds = {
        backend: kind
        for backend, reason in op["reasons"].items()
        for kind, words in _WORDS_OF_FAULTS.items()
        if words in reason
    }
    return _with_defaults(op, kinds=kinds, serves_check=False, first_piece=index, precision="", results=[], operands=[])


def _upgrade_verification(verification: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = _with_defaults(verification, device=HOST, runtime=None, bound=None, outputs=[], warnings=[])
    for key in ("demoted", "widened"):
        upgraded[key] = [_with_defaults(op, method=None, part_of=[]) for op in verification[key]]
    return upgraded


def _upgrade_quantization(quantization: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = _with_defaults(
        quantization,
        logits={},
        measured_on=None,
        worst_on={},
        too_little_data="",
        bound=None,
        judged_on=None,
        trials=[],
        harms=[],
        harms_are_estimates=False,
        why_no_harms="this report does not have the sensitivity of each",
        is_noise=any(ratio < USELESS_SQNR for ratio in quantization["sqnr_db"].values()),
        notes=[],
    )
    upgraded["logits"] = {name: _with_defaults(one, worst_kl=None) for name, one in upgraded["logits"].items()}
    upgraded["layers"] = [_with_defaults(layer, weight_bytes=None) for layer in quantization["layers"]]
    return upgraded


def _with_defaults(fields: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """Return the fields in their order, followed by the defaults of those that are missing."""
    return {**fields, **{name: default for name, default in defaults.items() if name not in fields}}
