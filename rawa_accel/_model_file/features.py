"""The record of a protein featurizer."""

import re
from dataclasses import dataclass
from numbers import Integral
from operator import lt
from typing import Any

from rawa_accel._model_file.fields import (
    check_entries,
    check_floats,
    check_keys,
    check_text,
    check_type,
)
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import (
    Check,
    allow_none,
    bind_arguments,
    check_choice,
    check_flag,
    check_integer,
    check_real,
)

TERMINUS_LENGTH = 511
"""Half of the maximum sequence length in ESM-2's training."""
_MAX_ESM_FEATURES = 2**16
_MAX_ATTENTION_CHANNELS = 1024
_MAX_FILTER_LENGTH = 63
_ORGANISM_GROUP_COUNT = 7
_ATTENTION_KEYS = "projection", "n_terminal", "c_terminal", "score_filter", "value_filter"


def _check_layers(name: str, layers: Any) -> None:
    is_list = isinstance(layers, list | tuple) and all(isinstance(i, Integral) for i in layers)
    if layers is not None and not (is_list and layers and all(map(lt, [0, *layers], layers))):
        raise ValueError(f"{name} must be an increasing list of layers from 1 on, not {layers!r}.")


def _check_pattern(name: str, value: Any, pattern: str) -> None:
    if not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise ValueError(f"{name} cannot be {value!r}")


_check_digest = bind_arguments(_check_pattern, "[0-9a-f]{64}")
# A revision becomes part of a path in the hub's cache.
_check_revision = allow_none(bind_arguments(_check_pattern, r"(?!.*\.\.)\w[\w./+-]*"))
_PSSM_PARAMETERS = dict.fromkeys(("pssm_dir", "blast_db"), allow_none(check_text))
_DATABASE_SOURCE = {"description": check_text, "digest": _check_digest}
_ESM_SOURCE = {
    **_DATABASE_SOURCE,
    "revision": _check_revision,
    "width": bind_arguments(check_integer, 1),
}

ESM_OPTIONS: dict[str, Check] = {
    "n_terminus": bind_arguments(check_integer, 0, TERMINUS_LENGTH),
    "layers": _check_layers,
    "maximum": check_flag,
    "precision": bind_arguments(check_choice, "auto", "float32"),
    "flag_junk": check_flag,
}
ESM_OF_VERSION_1 = {"layers": None, "maximum": False, "precision": "float32", "flag_junk": True}
"""The values that version 1 implies for the parameters that it lacks."""

SAVED_PARAMETERS: dict[str, dict[str, Check]] = {
    "PseAAC": {
        "lags": bind_arguments(check_integer, 0, 1000),
        "weight": bind_arguments(check_real, 0),
    },
    "PSSMMean": _PSSM_PARAMETERS,
    "PaperFeatures": _PSSM_PARAMETERS,
    "ESM": {"model": check_text, "revision": _check_revision, **ESM_OPTIONS},
}
"""The parameters that a file holds for each kind of protein features. The others, such as where
results are cached, belong to the machine, and a file may not set them."""


@dataclass(frozen=True, kw_only=True)
class FeaturesRecord:
    """A protein featurizer, and the database or weights that it was fitted with.

    Only ESM has the fields after `source`.
    """

    kind: str
    parameters: dict[str, Any]
    source: dict[str, Any] | None
    screen: HostArray | None = None
    """The coefficients of the two anomaly detectors, with their intercepts in a last column."""
    attention: dict[str, HostArray] | None = None
    """The weights of the attention pooling, whose columns follow those of the pooled layers."""
    motifs: tuple[str, ...] = ()
    """The motifs whose 0/1 columns come last."""
    organisms: dict[str, Any] | None = None
    """The "kingdom" that the model is for, and the "coefficients" of a logistic regression from the
    features to the organism groups, with its intercepts in a last column."""

    def __post_init__(self) -> None:
        check_entries("parameters", self.parameters, SAVED_PARAMETERS[self.kind])
        check_type("motifs", self.motifs, tuple)
        if self.kind == "ESM":
            self._check_esm_fields()
            return
        if self.source is not None:
            check_entries("source", self.source, {} if self.kind == "PseAAC" else _DATABASE_SOURCE)
        for name in ("screen", "attention", "organisms"):
            check_type(f"{self.kind}'s {name}", getattr(self, name), type(None))
        if self.motifs:
            raise ValueError(f"{self.kind} cannot have motifs")

    def _check_esm_fields(self) -> None:
        # Weights that were recorded in version 1 have no digest of their order.
        order = {"order": _check_digest} if "order" in (self.source or ()) else {}
        check_entries("source", self.source, _ESM_SOURCE | order)
        assert self.source is not None
        if self.attention is not None:
            _check_attention(self.attention, self.source["width"])
        for name in self.motifs:
            check_text("a motif", name)
        check_real("the number of features", self.n_features, 1, _MAX_ESM_FEATURES)
        if self.screen is not None:
            check_floats("screen", self.screen, 2, self.n_features + 1)
        if self.organisms is not None:
            checks = {
                "kingdom": bind_arguments(check_choice, "eukaryote", "prokaryote"),
                "coefficients": bind_arguments(
                    check_floats, _ORGANISM_GROUP_COUNT, self.n_features + 1
                ),
            }
            check_entries("organisms", self.organisms, checks)

    @property
    def kingdom(self) -> str | None:
        """The kingdom that a pretrained model is for."""
        return self.organisms["kingdom"] if self.organisms else None

    @property
    def n_features(self) -> int:
        if self.kind != "ESM" or not self.source:
            lags = self.parameters.get("lags", 0)
            return {"PseAAC": 20 + lags, "PSSMMean": 20, "PaperFeatures": 89}[self.kind]
        pooling_count = 1 + bool(self.parameters["n_terminus"]) + self.parameters["maximum"]
        layer_count = len(self.parameters["layers"] or ["last"])
        channel_count = self.attention["projection"].shape[1] if self.attention else 0
        pooled_count = self.source["width"] * pooling_count * layer_count
        return pooled_count + 2 * channel_count + len(self.motifs)


def _check_attention(weights: dict[str, HostArray], width: int) -> None:
    check_keys("attention", weights, _ATTENTION_KEYS)
    check_floats("projection", weights["projection"], width, None)
    channel_count = weights["projection"].shape[1]
    check_integer("the number of attention channels", channel_count, 1, _MAX_ATTENTION_CHANNELS)
    for name, array in weights.items():
        check_floats(name, array, None, channel_count)
        if name.endswith("filter") and (len(array) % 2 == 0 or len(array) > _MAX_FILTER_LENGTH):
            raise ValueError(f"{name} must have an odd length up to {_MAX_FILTER_LENGTH}")
