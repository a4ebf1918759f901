"""Organism inference and ruled-out compartments, with features that are the groups' logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rawa_accel._model_file import FeaturesRecord
from rawa_accel.proteins import OrganismResolver
from rawa_accel.proteins._organisms import GROUPS

CLASSES = ["Cellwall", "Cytoplasmic", "OuterMembrane", "Periplasmic"]
PROBABILITIES = np.array([[0.1, 0.3, 0.5, 0.1]])
RECORD = FeaturesRecord(
    kind="ESM",
    parameters={"model": "esm", "revision": None, "layers": None, "n_terminus": 0}
    | {"maximum": False, "precision": "auto", "flag_junk": False},
    source={"description": "esm", "revision": None, "digest": "0" * 64, "width": len(GROUPS)},
    organisms={"kingdom": "prokaryote", "coefficients": np.eye(len(GROUPS), len(GROUPS) + 1)},
)


def make_features(groups, logit=8.0):
    return logit * np.eye(len(GROUPS))[[list(GROUPS).index(name) for name in groups]]


def decide(groups):
    return OrganismResolver(RECORD, CLASSES, "auto").decide(make_features(groups))


def test_select_sample_spans_inputs_of_at_least_50_proteins():
    resolver = OrganismResolver(RECORD, CLASSES, "auto")
    assert resolver.select_sample(49) == []
    assert resolver.select_sample(50) == list(range(50))
    assert resolver.select_sample(4000) == list(range(0, 4000, 20))
    assert OrganismResolver(RECORD, CLASSES, "any").select_sample(4000) == []


def test_inferred_group_rules_out_compartments_for_every_protein():
    decision = decide(["gram-positive"] * 60 + ["archaea"] * 37 + ["gram-negative"] * 3)
    assert decision.group == "gram-positive"
    assert "OuterMembrane and Periplasmic are ruled out" in decision.summary
    features = make_features(["gram-negative"])
    assert_allclose(decision.apply(features, PROBABILITIES, False)[0], [[0.25, 0.75, 0, 0]])
    assert_allclose(decision.apply(features, PROBABILITIES, True)[0], [[0.1, 0.3, 0, 0]])


def test_wrong_kingdom_raises_and_names_other_model():
    with pytest.raises(ValueError, match="Use the model eukaryote"):
        decide(["plant"] * 50)
    with pytest.raises(ValueError, match="Use the model eukaryote"):
        OrganismResolver(RECORD, CLASSES, "plant")


@pytest.mark.parametrize("other_group", ["gram-negative", "animal"])
def test_mixed_input_is_judged_per_protein(other_group):
    decision = decide(["gram-positive"] * 40 + [other_group] * 10)
    assert decision.group is None
    features = make_features(["gram-positive", "gram-negative", "animal"])
    result = decision.apply(features, PROBABILITIES.repeat(3, axis=0), False)
    assert result.probabilities[:2].argmax(axis=1).tolist() == [1, 2]
    assert result.is_rejected.tolist() == [False, False, True]
    assert result.notes == [
        "OuterMembrane was ruled out for the likely organism",
        "",
        "looks like a eukaryote's protein",
    ]


def test_weak_organism_evidence_keeps_confident_label():
    decision = OrganismResolver(RECORD, CLASSES, "auto").decide(None)
    probabilities = np.array([[0.01, 0.02, 0.96, 0.01], [0.1, 0.3, 0.5, 0.1]])
    result = decision.apply(make_features(["gram-positive"] * 2, logit=1), probabilities, False)
    assert result.probabilities.argmax(axis=1).tolist() == [2, 1]


def test_explicit_group_needs_a_class_that_can_be_ruled_out():
    decision = OrganismResolver(None, CLASSES, "gram-negative").decide(None)
    assert decision.excluded_classes.tolist() == [True, False, False, False]
    with pytest.raises(ValueError, match="does not apply"):
        OrganismResolver(None, ["a", "b"], "gram-negative")
