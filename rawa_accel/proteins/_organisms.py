"""Inferring the organism group from features, and ruling out the compartments that it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rawa_accel._model_file import FeaturesRecord
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import check_choice
from rawa_accel._utils.messages import Message


class OrganismGroup(NamedTuple):
    """Organisms that have the same compartments."""

    kingdom: str
    description: str
    missing_compartments: tuple[str, ...]


_DIDERM_COMPARTMENTS = ("OuterMembrane", "Periplasmic")
# The rows of a model file's organism classifier are in this order.
GROUPS = {
    "gram-negative": OrganismGroup("prokaryote", "a Gram-negative bacterium", ("Cellwall",)),
    "gram-positive": OrganismGroup("prokaryote", "a Gram-positive bacterium", _DIDERM_COMPARTMENTS),
    "archaea": OrganismGroup("prokaryote", "an archaeon", _DIDERM_COMPARTMENTS),
    "plant": OrganismGroup("eukaryote", "a plant", ()),
    "animal": OrganismGroup("eukaryote", "an animal", ("Plastid",)),
    "fungus": OrganismGroup("eukaryote", "a fungus", ("Plastid",)),
    "protist": OrganismGroup("eukaryote", "a protist or another eukaryote", ()),
}
ORGANISM_CHOICES = ("auto", *(name for name in GROUPS if name != "protist"), "any")
_OTHER_KINGDOM = {"eukaryote": "prokaryote", "prokaryote": "eukaryote"}

MIN_PROTEOME_SIZE = 50
_MAX_SAMPLE_SIZE = 200
# An input is mixed if more than this fraction of it clearly contradicts its most likely group.
_MAX_CONTRADICTING_FRACTION = 0.06
_CLEAR_PROBABILITY = 0.9
# The probability of the other kingdom from which a single protein gets no label.
_REJECTION_PROBABILITY = 0.98


def compute_group_likelihoods(coefficients: HostArray, features: HostArray) -> HostArray:
    """Return each row's probability for each of `GROUPS` under a uniform prior."""
    logits = features @ coefficients[:, :-1].T + coefficients[:, -1]
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -100), dtype=np.float64)
    return odds / odds.sum(axis=1, keepdims=True)


def _is_mixed(likelihoods: HostArray, is_contradicting: HostArray) -> bool:
    """Return whether too many rows clearly belong to the columns in `is_contradicting`."""
    probabilities = likelihoods[:, is_contradicting].sum(axis=1) / likelihoods.sum(axis=1)
    return bool(np.mean(probabilities > _CLEAR_PROBABILITY) > _MAX_CONTRADICTING_FRACTION)


def _build_kingdom_mask(kingdom: str | None) -> HostArray:
    return np.array([group.kingdom == kingdom for group in GROUPS.values()])


def _build_exclusion_table(classes: Sequence[str]) -> HostArray:
    """Return whether each group lacks each class, with shape (n_groups, n_classes)."""
    return np.array([np.isin(classes, group.missing_compartments) for group in GROUPS.values()])


class OrganismResult(NamedTuple):
    """A block's probabilities after the missing compartments have been ruled out."""

    probabilities: HostArray
    notes: list[str]
    is_rejected: HostArray
    """Whether each protein is clearly of the wrong kingdom, and must get no label."""


@dataclass(frozen=True)
class OrganismDecision:
    """How the proteins of one input are treated."""

    classes: Sequence[str]
    group: str | None = None
    """The group of the whole input, if it has one."""
    summary: str = ""
    record: FeaturesRecord | None = None
    """Its organism classifier judges each protein. None if the whole input was decided."""

    @property
    def excluded_classes(self) -> HostArray:
        """Whether each class is ruled out for the whole input."""
        return np.isin(self.classes, GROUPS[self.group].missing_compartments if self.group else ())

    def apply(
        self, features: HostArray, probabilities: HostArray, is_multilabel: bool
    ) -> OrganismResult:
        """Set the probabilities of missing compartments to 0, and renormalize single-label rows.

        Parameters
        ----------
        features : ndarray of shape (n_proteins, n_features)
            The featurizer's output, before any scaling.
        probabilities : ndarray of shape (n_proteins, n_classes)
            The classifier's output, which is left unchanged.
        is_multilabel : bool
            Whether the classes are independent.
        """
        notes = np.full(len(probabilities), "", object)
        is_excluded = np.broadcast_to(self.excluded_classes, probabilities.shape)
        is_rejected = np.zeros(len(probabilities), bool)
        if self.record is not None:
            is_excluded, is_rejected = self._judge_proteins(self.record, features, probabilities)
            top = probabilities.argmax(axis=1)
            for row in np.flatnonzero(is_excluded[np.arange(len(top)), top]):
                notes[row] = f"{self.classes[top[row]]} was ruled out for the likely organism"
            other_kingdom = _OTHER_KINGDOM[str(self.record.kingdom)]
            notes[is_rejected] = f"looks like a {other_kingdom}'s protein"
        if is_excluded.any():
            probabilities = np.where(is_excluded, 0, probabilities)
            if not is_multilabel:
                probabilities /= probabilities.sum(axis=1, keepdims=True)
        return OrganismResult(probabilities, notes.tolist(), is_rejected)

    def _judge_proteins(
        self, record: FeaturesRecord, features: HostArray, probabilities: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return which classes are ruled out for each protein, and which proteins are rejected."""
        assert record.organisms is not None
        likelihoods = compute_group_likelihoods(record.organisms["coefficients"], features)
        is_served = _build_kingdom_mask(record.kingdom)
        served_total = likelihoods[:, is_served].sum(axis=1, keepdims=True)
        lacking_total = likelihoods[:, is_served] @ _build_exclusion_table(self.classes)[is_served]
        is_rejected = served_total[:, 0] < 1 - _REJECTION_PROBABILITY
        # That the organism lacks a class must be likely, and more likely than the class itself.
        return lacking_total / served_total > np.maximum(probabilities, 0.5), is_rejected


class OrganismResolver:
    """Applies the option `organism` to the inputs of one model.

    Parameters
    ----------
    record : FeaturesRecord or None
        The model's featurizer. None if it was fitted on a table.
    classes : sequence of str
        The model's classes.
    organism : str
        One of `ORGANISM_CHOICES`.
    """

    def __init__(
        self, record: FeaturesRecord | None, classes: Sequence[str], organism: str
    ) -> None:
        self._classes = list(classes)
        self._group = organism if organism in GROUPS else None
        check_choice("organism", organism, *ORGANISM_CHOICES)
        kingdom = record.kingdom if record else None
        self._record = record if kingdom and organism == "auto" else None
        if self._group is not None:
            self._check_group(self._group, kingdom)

    def _check_group(self, name: str, model_kingdom: str | None) -> None:
        kingdom = GROUPS[name].kingdom
        if model_kingdom is None:
            if not _build_exclusion_table(self._classes)[_build_kingdom_mask(kingdom)].any():
                template = "{organism=#0} does not apply: the model has no class that a {1} lacks."
                raise ValueError(Message(template, name, kingdom))
        elif model_kingdom != kingdom:
            template = "{organism=#0} is a {1}, but the model is for {2}s. Use the model {1}."
            raise ValueError(Message(template, name, kingdom, model_kingdom))

    def select_sample(self, protein_count: int) -> list[int]:
        """Return the indices of the proteins whose features `decide` needs. There may be none."""
        if self._record is None or protein_count < MIN_PROTEOME_SIZE:
            return []
        sample_size = min(protein_count, _MAX_SAMPLE_SIZE)
        return [index * protein_count // sample_size for index in range(sample_size)]

    def decide(self, sample_features: HostArray | None) -> OrganismDecision:
        """Decide for one input. Without `sample_features`, "auto" judges each protein alone.

        Raises
        ------
        ValueError
            If the sample is of the wrong kingdom for the model.
        """
        if self._record is None or sample_features is None:
            return OrganismDecision(self._classes, self._group, record=self._record)
        assert self._record.organisms is not None
        coefficients, kingdom = self._record.organisms["coefficients"], str(self._record.kingdom)
        likelihoods = compute_group_likelihoods(coefficients, sample_features)
        index = int(np.log(likelihoods).sum(axis=0).argmax())
        name, group = list(GROUPS.items())[index]
        is_same_kingdom = _build_kingdom_mask(group.kingdom)
        if not _is_mixed(likelihoods, ~is_same_kingdom):
            if group.kingdom != kingdom:
                template = (
                    "The proteins look like a {0}'s, but the model is for {1}s. Use the model {0}, "
                    "or set {organism='any'} to label them anyway."
                )
                raise ValueError(Message(template, group.kingdom, kingdom))
            table = _build_exclusion_table(self._classes)
            has_other_compartments = (table != table[index]).any(axis=1)
            if not _is_mixed(likelihoods * is_same_kingdom, has_other_compartments):
                return OrganismDecision(self._classes, name, _describe_group(name))
        summary = "No single organism group fits the proteins, so each is judged alone."
        return OrganismDecision(self._classes, summary=summary, record=self._record)


def _describe_group(name: str) -> Message:
    _, description, missing = GROUPS[name]
    verb = "are" if len(missing) > 1 else "is"
    consequence = f", so {' and '.join(missing)} {verb} ruled out" if missing else ""
    template = "The proteins look like those of {0}{1}. {organism} overrides this."
    return Message(template, description, consequence)
