"""Loading the pretrained models."""

from dataclasses import replace

import numpy as np
from sklearn.pipeline import Pipeline

from rawa_accel._backends import Device
from rawa_accel._model_file.archive import list_pretrained_models
from rawa_accel._utils.checks import check_choice
from rawa_accel.pipeline._persistence import load
from rawa_accel.proteins._organisms import ORGANISM_CHOICES, OrganismResolver


def load_ready_model(
    name: str, backend: str = "auto", device: Device = None, *, organism: str = "any"
) -> Pipeline:
    """Load a pretrained model of subcellular location. It needs the `esm` extra.

    Parameters
    ----------
    name : {"eukaryote", "eukaryote-multilabel", "prokaryote"}
    backend, device
        Where to predict, as in `RaWaClassifier`.
    organism : str, default="any"
        "gram-negative", "gram-positive", "archaea", "plant", "animal" or "fungus". The
        compartments that this group lacks get a probability of 0. "any" rules out none.

    Returns
    -------
    model : Pipeline
        Its `predict` takes sequences. ESM-2's weights are downloaded on first use.
    """
    paths = list_pretrained_models()
    check_choice("name", name, *paths)
    check_choice("organism", organism, *(each for each in ORGANISM_CHOICES if each != "auto"))
    model = load(paths[name], backend, device)
    step_name, classifier = model.steps[-1]
    classes = getattr(classifier, "label_names_", classifier.classes_)
    decision = OrganismResolver(model[0]._to_record(), classes, organism).decide(None)
    if excluded := np.flatnonzero(decision.excluded_classes).tolist():
        record = replace(classifier._to_record(), absent=tuple(excluded))
        model.steps[-1] = step_name, type(classifier)._from_record(record, backend, device)
    return model
