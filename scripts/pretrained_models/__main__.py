"""Train and score the pretrained models. docs/ready-made-models.md gives the commands.

A job writes its figures to OUTPUT/NAME.json as they come, and its model to OUTPUT/NAME.rawa. The
embeddings and checkpoints are kept in CACHE, so an interrupted job resumes.
"""

import argparse
import json
import logging
from dataclasses import asdict
from pathlib import Path

import numpy as np
from joblib import Memory
from sklearn.pipeline import Pipeline

from rawa_accel import load
from rawa_accel._model_file import TrainingMetadata
from rawa_accel.pipeline._metadata import hash_sequences
from rawa_accel.proteins._organisms import GROUPS
from scripts.pretrained_models import datasets, detectors, metrics, storage
from scripts.pretrained_models.attention import apply_attention
from scripts.pretrained_models.datasets import EUKARYOTE_CLASSES, FOLD_COUNT, ProteinSet
from scripts.pretrained_models.embeddings import EmbeddingStore
from scripts.pretrained_models.recipe import Recipe, Settings, Trainer, compute_features

logger = logging.getLogger(__name__)

EUKARYOTE_RECIPE = Recipe((6, 9, 12), ("pts1", "pts2", "kdel", "dilysine", "caax"), head_count=3)
PROKARYOTE_RECIPE = Recipe((8, 12), ("lipobox", "tat", "lpxtg"), head_count=1)
# The HPA test set has too few proteins of the other compartments, or none.
_HPA_CLASSES = [
    "Cell membrane",
    "Cytoplasm",
    "Endoplasmic reticulum",
    "Golgi apparatus",
    "Mitochondrion",
    "Nucleus",
]
# The first two have an N-terminal sorting signal. That of most peroxisomal proteins is C-terminal.
_SIGNAL_CLASSES = ["Extracellular", "Mitochondrion", "Peroxisome"]


class Job:
    """One run of the script."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._data = options.data
        self._store = EmbeddingStore(options.cache)
        self._memory = Memory(options.cache, verbose=0)
        self._figures: dict[str, object] = {}

    def train_eukaryote(self) -> None:
        """Train on DeepLoc 1's training set, and score its test set.

        The other proteins of the multi-label training set also train the attention pooling.
        """
        train = self._assign_folds(self._read_deeploc("train"))
        others = self._read_multilabel_training_set()
        others = others.select_rows(~datasets.find_duplicates(others.sequences, train.sequences))
        model = self._train_model(EUKARYOTE_RECIPE, train, "eukaryote", "DeepLoc 1", others)
        test = self._read_deeploc("test")
        probabilities = model[1:].predict_proba(self._compute_eukaryote_features(model, test))
        self._record(
            "test", metrics.score_probabilities(test.labels, probabilities, model.classes_)
        )
        self._record_attended_regions(model, test)

    def train_multilabel(self) -> None:
        """Train on UniProt's locations without the test sets' homologues, and score HPA."""
        train = self._read_multilabel_training_set()
        model = self._train_model(EUKARYOTE_RECIPE, train, "eukaryote", "UniProt")
        test = self._read_hpa()
        predicted = np.asarray(model[1:].predict(self._compute_eukaryote_features(model, test)))
        columns = [EUKARYOTE_CLASSES.index(name) for name in _HPA_CLASSES]
        labels = test.labels[:, columns], predicted[:, columns]
        self._record("test", metrics.score_multilabel(*labels, _HPA_CLASSES))
        self._record_attended_regions(model, self._read_deeploc("test"))

    def train_prokaryote(self) -> None:
        """Train on PSORTb's proteins."""
        train = self._assign_folds(datasets.read_psortb(self._data / "sclblast")[0])
        self._train_model(PROKARYOTE_RECIPE, train, "prokaryote", "PSORTb 3")

    def score_deeplocpro(self) -> None:
        """Score each of DeepLocPro's folds by a model of the others. No model is written.

        The settings are those that the job `prokaryote` selected.
        """
        figures = json.loads((self._options.output / "prokaryote.json").read_text())
        proteins = datasets.read_deeplocpro(self._data / "deeplocpro_folds.csv.xz")
        trainer = self._build_trainer(PROKARYOTE_RECIPE, proteins, FOLD_COUNT)
        scores = trainer.compute_held_out_scores(Settings(**figures["settings"]))
        _, group_by_sequence = datasets.read_psortb(self._data / "sclblast")
        classes = np.unique(proteins.labels)
        for row, sequence in zip(scores, trainer.validation.sequences, strict=True):
            if group := group_by_sequence.get(sequence):
                row[np.isin(classes, GROUPS[group].missing_compartments)] = -np.inf
        predicted = classes[scores.argmax(axis=1)]
        self._record("folds", metrics.score_labels(trainer.validation.labels, predicted))

    def _read_deeploc(self, part: str) -> ProteinSet:
        return datasets.read_deeploc(self._data / f"deeploc_{part}.fasta.gz")

    def _read_hpa(self) -> ProteinSet:
        return datasets.read_hpa(self._data / "deeploc2_hpa_test.csv")

    def _read_multilabel_training_set(self) -> ProteinSet:
        """Return UniProt's proteins without the homologues of both test sets, in folds."""
        deeploc = self._read_deeploc("train")
        proteins = datasets.read_seq2loc(self._data / "seq2loc_uniprot_train.csv.xz", deeploc)
        excluded = [*self._read_hpa().sequences, *self._read_deeploc("test").sequences]
        proteins = self._memory.cache(datasets.remove_homologues)(proteins, excluded)
        proteins = self._assign_folds(proteins)
        if sample_length := self._options.sample_length:
            return datasets.sample_by_length(proteins, sample_length)
        return proteins

    def _record_attended_regions(self, model: Pipeline, test: ProteinSet) -> None:
        test = test.select_rows(np.isin(test.labels, _SIGNAL_CLASSES))
        states = self._store.load_residues(test.sequences)
        _, weights = apply_attention(model[0]._attention, states)
        self._record("n_terminal", metrics.measure_n_terminal_attention(test.labels, weights))

    def _assign_folds(self, proteins: ProteinSet) -> ProteinSet:
        return self._memory.cache(datasets.assign_homology_folds)(proteins)

    def _build_trainer(
        self,
        recipe: Recipe,
        proteins: ProteinSet,
        fold_count: int,
        auxiliary: ProteinSet | None = None,
    ) -> Trainer:
        cache, backend = self._options.cache, self._options.backend
        return Trainer(self._store, recipe, proteins, range(fold_count), cache, backend, auxiliary)

    def _train_model(
        self,
        recipe: Recipe,
        train: ProteinSet,
        kingdom: str,
        origin: str,
        auxiliary: ProteinSet | None = None,
    ) -> Pipeline:
        """Select the settings, fit and save the model, and return it as users load it."""
        trainer = self._build_trainer(recipe, train, self._options.validation_folds, auxiliary)
        settings, objectives = trainer.select_settings()
        self._record("search", [asdict(each) | {"objective": x} for each, x in objectives.items()])
        self._record("settings", asdict(settings))
        model, figures = trainer.fit_pipeline(settings)
        self._record("validation", figures)
        model[0].screen_ = detectors.fit_anomaly_detectors(self._store, model[0], train.sequences)
        self._fit_organism_classifier(model, kingdom)
        model[-1].training_metadata_ = _build_metadata(train, origin, figures)
        path = self._options.output / f"{self._options.job}.rawa"
        storage.save_compressed(path, model)
        self._record("file_bytes", path.stat().st_size)
        return load(path)

    def _fit_organism_classifier(self, model: Pipeline, kingdom: str) -> None:
        paths = (self._data / name for name in ("DB.fasta.gz", "TAXONOMY", "sclblast"))
        organisms = datasets.read_organisms(*paths)
        coefficients = detectors.fit_organism_classifier(self._store, model[0], organisms)
        model[0]._organisms = {"kingdom": kingdom, "coefficients": coefficients}

    def _compute_eukaryote_features(self, model: Pipeline, proteins: ProteinSet) -> np.ndarray:
        return compute_features(
            self._store, EUKARYOTE_RECIPE, model[0]._attention, proteins.sequences
        )

    def _record(self, name: str, figures: object) -> None:
        self._figures[name] = figures
        path = self._options.output / f"{self._options.job}.json"
        path.write_text(json.dumps(self._figures, indent=1, default=float))
        logger.info("%s: %s", name, json.dumps(figures, default=float)[:300])


def _build_metadata(train: ProteinSet, origin: str, figures: dict) -> TrainingMetadata:
    if train.is_multilabel:
        sizes, score = train.labels.sum(axis=0), f"Micro-F1: {figures['micro_f1']:.3f}"
    else:
        sizes = np.unique(train.labels, return_counts=True)[1]
        score = f"Accuracy: {figures['accuracy']:.1%}"
    summary = {
        "data": origin,
        "rows": len(train),
        "sizes": sizes.tolist(),
        "groups": None,
        "accuracy": f"{score} on held-out homology groups, which also chose the settings.",
    }
    return TrainingMetadata(summary=summary, row_hashes=np.unique(hash_sequences(train.sequences)))


_JOBS = {
    "eukaryote": Job.train_eukaryote,
    "eukaryote-multilabel": Job.train_multilabel,
    "prokaryote": Job.train_prokaryote,
    "deeplocpro": Job.score_deeplocpro,
}


def main() -> None:
    """Run the job that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=_JOBS)
    parser.add_argument("--data", type=Path, required=True, help="the directory of data sets")
    parser.add_argument("--cache", type=Path, required=True, help="it needs up to 25 GB")
    parser.add_argument("--output", type=Path, required=True, help="the directory to write to")
    parser.add_argument("--backend", default="auto")
    parser.add_argument(
        "--validation-folds",
        type=int,
        choices=range(1, FOLD_COUNT + 1),
        default=1,
        help="how many homology folds to hold out in turn, for the settings and the calibration",
    )
    parser.add_argument(
        "--sample-length",
        type=int,
        metavar="L",
        help="sample the multi-label training set, keeping a protein of n residues with "
        "probability L / n",
    )
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    options.output.mkdir(parents=True, exist_ok=True)
    _JOBS[options.job](Job(options))


if __name__ == "__main__":
    main()
