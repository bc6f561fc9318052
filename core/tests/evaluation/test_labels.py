"""Which of the program's classes a data set means."""

import numpy as np
import pytest
import torch

from lowerkit import LowerkitError
from lowerkit.evaluation.labels import Classes

NAMES = ["tench, Tinca tinca", "traffic light", "crane", "crane", "C", "C++", "7"]
ANIMALS, NUMBERED = ["dog", "cat", "hen"], ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.mark.parametrize(
    ("label", "number"),
    [
        *[("Traffic_Light", 1), ("traffic-light", 1), ("tench", 0), ("tinca tinca", 0), ("c++", 5), ("c", 4)],
        *[(3, 3), ("3", 3), ("003", 3), (np.int32(3), 3), (torch.tensor([3]), 3), (3.0, 3), ("7", 6)],
    ],
    ids=str,
)
def test_a_class_is_found_by_its_name_or_else_its_number(label, number):
    assert Classes(NAMES).find(label) == number


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("crane", "fits several of the program's classes: 2, 3"),
        ("wolf", "has no class 'wolf'. .* 'traffic light', .* and 1 more"),
        (7, "no class 7: its classes count from 0 to 6"),
        (-1, "no class -1"),
        (0.5, "the name or the number of one class"),
        (torch.tensor([0, 1]), "the name or the number of one class"),
    ],
    ids=str,
)
def test_any_other_label_is_refused(label, message):
    with pytest.raises(LowerkitError, match=message):
        Classes(NAMES).find(label)


@pytest.mark.parametrize(
    ("labels", "declared", "meant", "note"),
    [
        (ANIMALS, {1: "Cat", 5: "Dog", 90: "hen"}, {1: 1, 5: 0, 90: 2}, ""),
        (ANIMALS, {0: "hen"}, {0: 2}, ""),
        (ANIMALS, {0: "animals", 1: "cat", 2: "dog", 3: "hen"}, {1: 1, 2: 0, 3: 2}, ""),
        (ANIMALS, {1: "dog", 2: "cat", 4: "chicken"}, {1: 0, 2: 1, 4: 2}, "order"),
        (NUMBERED, {1: "cat", 5: "dog", 90: "hen"}, {1: 0, 5: 1, 90: 2}, "order"),
        (NUMBERED, {2: "hen"}, {2: 2}, "numbers"),
        (["crane", "crane", "hen"], {0: "crane", 1: "crane", 2: "hen"}, {0: 0, 1: 1, 2: 2}, "order"),
    ],
    ids=["gaps", "a subset", "Roboflow", "one other word", "no names", "no names, a subset", "a name twice"],
)
def test_declared_classes_are_matched_by_name_wherever_they_can_be(labels, declared, meant, note):
    classes, notes = Classes(labels), []
    matched = classes.match(declared, notes)
    assert {number: classes.find(matched[number]) for number in meant} == meant
    assert [f"by their {note}" in one for one in notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("labels", "folders", "meant"),
    [
        (ANIMALS, ["0", "2"], [0, 2]),
        (ANIMALS, ["1", "2", "3"], [0, 1, 2]),
        (ANIMALS, ["n01440764", "n01443537", "n01484850"], [0, 1, 2]),
        (NUMBERED, ["cat", "dog", "hen"], [0, 1, 2]),
        (["9", "10", "11"], ["10", "9"], [1, 0]),
    ],
)
def test_folders_without_a_name_in_common_count_by_number_or_by_order(labels, folders, meant):
    classes = Classes(labels)
    assert [classes.find(classes.match_names(folders, [])[name]) for name in folders] == meant


@pytest.mark.parametrize(
    ("labels", "folders"),
    [
        (ANIMALS, ["Huhn", "Hund", "Katze"]),
        (ANIMALS, ["cat", "dog", "owl"]),
        (ANIMALS, ["n01440764", "n01484850"]),
        (NUMBERED, ["cat", "hen"]),
    ],
)
def test_folders_are_not_matched_by_a_guess(labels, folders):
    classes = Classes(labels)
    with pytest.raises(LowerkitError, match="has no class"):
        list(map(classes.find, classes.match_names(folders, []).values()))
