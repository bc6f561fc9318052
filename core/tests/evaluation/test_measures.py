"""Each measure against another library's, also with the weights that the bootstrap gives it."""

import jiwer
import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import accuracy_score, jaccard_score

from coco_files import score_with_pycocotools
from lowerkit import LowerkitError
from lowerkit.evaluation.intervals import estimate_intervals
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.measures.accuracy import TopAccuracy
from lowerkit.evaluation.measures.average_precision import ImageBoxes, MeanAveragePrecision
from lowerkit.evaluation.measures.pixel_overlap import MeanIou
from lowerkit.evaluation.measures.word_errors import WordErrorRate

CLASSES = Classes(["a", "b", "c", "never"])


def draw_boxes(generator):
    """Return the detections and the objects of an image. Some objects are crowds, and some are found twice."""
    count = generator.integers(5)
    corners = generator.uniform(0, 80, (count, 2))
    edges, classes = (
        np.hstack([corners, corners + generator.uniform(10, 40, (count, 2))]),
        generator.integers(3, size=count),
    )
    found = generator.integers(count, size=generator.integers(8)) if count else []
    found_edges = np.vstack([edges[found] + generator.normal(0, 1.5, (len(found), 4)), [[0, 0, 9, 9]]])
    found_classes = [*classes[found], generator.integers(4)]
    detections = ImageBoxes.of(found_edges, found_classes, generator.uniform(size=len(found_classes)))
    return detections, ImageBoxes.of(edges, classes, is_crowd=generator.uniform(size=count) < 0.2)


def as_coco(tallies):
    def annotate(side):
        return [
            {"image_id": image, "category_id": int(one.classes[place]), "bbox": box}
            | ({"iscrowd": int(one.is_crowd[place])} if side else {"score": one.scores[place]})
            for image, one in enumerate(tally[side] for tally in tallies)
            for place, box in enumerate(one.corners_and_sizes.tolist())
        ]

    images, categories = [{"id": image} for image in range(len(tallies))], [{"id": number} for number in range(4)]
    return {"images": images, "categories": categories, "annotations": annotate(1)}, annotate(0)


@pytest.mark.parametrize("seed", range(3))
def test_map_with_weights_is_that_of_pycocotools_on_images_that_are_repeated_so_often(seed):
    generator, measure = np.random.default_rng(seed), MeanAveragePrecision(CLASSES)
    tallies, weights = [draw_boxes(generator) for _ in range(30)], generator.integers(4, size=30)
    repeated = [tally for tally, weight in zip(tallies, weights, strict=True) for _ in range(weight)]
    assert measure.score(tallies) == pytest.approx(wanted := score_with_pycocotools(*as_coco(tallies)))
    assert measure.make_scorer(tallies)(weights) == pytest.approx(score_with_pycocotools(*as_coco(repeated)))
    assert 10 < wanted[0] < 90


def test_a_detector_that_finds_nothing_scores_0_and_images_without_objects_have_no_score():
    measure, nothing = MeanAveragePrecision(CLASSES), ImageBoxes.of([], [], [])
    missed = [(nothing, ImageBoxes.of([[0, 0, 5, 5]], [1]))]
    assert measure.score(missed).tolist() == measure.make_scorer(missed)(np.ones(1)).tolist() == [0, 0, 0]
    assert np.isnan(measure.score([(nothing, ImageBoxes.of([], []))])).all()


def test_detections_differ_by_what_one_has_and_the_other_lacks_in_any_order():
    distance = MeanAveragePrecision(CLASSES).measure_distance
    edges = [[0, 0, 5, 5], [9, 9, 20, 20]]
    both = ImageBoxes.of(edges, [0, 1], [0.9, 0.6])
    assert distance(both, ImageBoxes.of(edges[::-1], [1, 0], [0.6, 0.9])) == 0
    assert distance(ImageBoxes.of(edges[:1], [0], [0.9]), both) == pytest.approx(0.6)
    assert distance(both, ImageBoxes.of(edges, [2, 1], [0.9, 0.6])) == pytest.approx(0.9)


def test_miou_is_scikit_learns_over_all_the_pixels_that_are_judged():
    generator, measure = np.random.default_rng(0), MeanIou(CLASSES)
    masks = [generator.choice([0, 1, 2, 255], size, p=[0.6, 0.2, 0.1, 0.1]) for size in [(9, 7), (20, 30), (5, 5)]]
    found = [np.where(generator.uniform(size=mask.shape) < 0.7, mask % 255, 1) for mask in masks]
    tallies = [measure.tally(got, measure.read_truth(mask)) for got, mask in zip(found, masks, strict=True)]
    wanted, got = (np.concatenate([side[index].ravel() for index in (0, 1, 1)]) for side in (masks, found))
    pixels = wanted[wanted != 255], got[wanted != 255]
    expected = [100 * jaccard_score(*pixels, average="macro"), 100 * accuracy_score(*pixels)]
    assert measure.make_scorer(tallies)(np.array([1, 2, 0])) == pytest.approx(expected)


def test_white_is_the_second_of_two_classes_and_otherwise_not_judged():
    mask = np.array([[0, 255]] * 2, np.uint8)
    assert MeanIou(Classes(["ground", "road"])).read_truth(mask).tolist() == [[0, 1]] * 2
    assert MeanIou(CLASSES).read_truth(np.dstack([mask] * 3)).tolist() == [[0, -1]] * 2


@pytest.mark.parametrize(
    ("mask", "message"),
    [([[0, 4]], "has the class 4"), ([[0, 1 / 255]], "shares of 255"), ([[[9, 0, 0]] * 2] * 2, "neither colours")],
)
def test_a_mask_without_the_numbers_of_classes_is_refused(mask, message):
    with pytest.raises(LowerkitError, match=message):
        MeanIou(CLASSES).read_truth(mask)


def test_word_errors_are_jiwers_over_all_clips_without_case_and_punctuation():
    measure = WordErrorRate()
    pairs = [("It’s a well-known fact.", "ITS A WELL KNOWN ACT"), ("Yes, sir!", ""), ("", "hm"), ("Grüße", "grüsse")]
    texts = ["its a well known fact", "yes sir", "", "grüsse"], ["its a well known act", "", "hm", "grüsse"]
    got = measure.score([measure.tally(prediction, truth) for truth, prediction in pairs])
    assert got == pytest.approx([100 * jiwer.wer(*texts), 100 * jiwer.cer(*texts)]) and got[0] == 50


def test_the_interval_of_a_change_is_that_of_scipys_paired_bootstrap():
    generator = np.random.default_rng(0)
    in_float = generator.uniform(size=2000) < 0.7
    quantized = in_float ^ (generator.uniform(size=2000) < 0.05)
    sides = [[[right, 1] for right in side] for side in (quantized, in_float)]
    own, change = estimate_intervals(TopAccuracy(CLASSES), sides, is_agreement=False)
    statistic = lambda a, b, axis: 100 * (a.mean(axis) - b.mean(axis))
    wanted = scipy.stats.bootstrap((quantized, in_float), statistic, paired=True, n_resamples=2000, method="percentile")
    assert change[:, 0] == pytest.approx(wanted.confidence_interval, abs=0.3)
    assert np.ptp(change) < 0.7 * np.ptp(own)


def test_no_changed_answer_is_no_proof_that_none_changes():
    measure, tallies = TopAccuracy(CLASSES), [[1, 1]] * 100
    assert estimate_intervals(measure, [tallies] * 2, is_agreement=False)[1].ravel().tolist() == [-3, 3]
    one_gained = [tallies, [[0, 1], *tallies[1:]]]
    assert estimate_intervals(measure, one_gained, is_agreement=False)[1].ravel().tolist() == [-2, 4]
    own, change = estimate_intervals(measure, [tallies] * 2, is_agreement=True)
    assert (own.ravel().tolist(), change.ravel().tolist()) == ([97, 100], [-3, 0])
    assert estimate_intervals(measure, [tallies[:9]] * 2, is_agreement=False) == (None, None)
