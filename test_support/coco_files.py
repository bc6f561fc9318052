"""What pycocotools itself says of some detections, with all its default settings."""

import copy

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def score_with_pycocotools(dataset, detections):
    """Return mAP, mAP50 and mAP75 in percent. Both arguments are as in COCO's JSON files, but need no ids or areas."""
    truth = COCO()
    truth.dataset = {"info": {}, **copy.deepcopy(dataset)}
    for number, one in enumerate(truth.dataset["annotations"], 1):
        one.update(id=number, area=one["bbox"][2] * one["bbox"][3], iscrowd=one.get("iscrowd", 0))
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(detections)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return (100 * evaluation.stats[:3]).tolist()
