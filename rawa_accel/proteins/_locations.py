"""UniProt's subcellular-location comments, as labels of the main compartments."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from rawa_accel._utils.checks import check_choice
from rawa_accel._utils.messages import make_error

COMPARTMENTS = {
    "eukaryote": (
        "Cytoplasm",
        "Nucleus",
        "Extracellular",
        "Cell membrane",
        "Mitochondrion",
        "Plastid",
        "Endoplasmic reticulum",
        "Lysosome/Vacuole",
        "Golgi apparatus",
        "Peroxisome",
    ),
    "prokaryote": (
        "Cytoplasmic",
        "CytoplasmicMembrane",
        "Periplasmic",
        "OuterMembrane",
        "Cellwall",
        "Extracellular",
    ),
}
HEADING = "SUBCELLULAR LOCATION:"

# Experimental evidence is enough if it labels this many proteins, or this share of them.
_MIN_EXPERIMENTAL_COUNT = 1000
_MIN_EXPERIMENTAL_FRACTION = 0.5
# A few proteins may seem to be of the other kingdom, since automatic annotation makes mistakes.
_MIN_KINGDOM_FRACTION = 0.9

_DOMAINS = {
    "Eukaryota": "eukaryote",
    "Bacteria": "prokaryote",
    "Archaea": "prokaryote",
    "Viruses": "virus",
}
_DOMAIN = re.compile(rf"(?:^|[,;])\s*({'|'.join(_DOMAINS)})\s*(?:$|[,;.(])")
_EVIDENCE = re.compile(r"\{[^{}]*\}")
_EXPERIMENT = "ECO:0000269"
_INFERRED = re.compile(r"\((?:By similarity|Probable|Potential)\)", re.IGNORECASE)
_FORM = re.compile(r"\s*(?:\[(.*?)\]|([^:]*)):")


class Annotation(NamedTuple):
    """What UniProt says of one protein. Only the comment is needed."""

    comment: str
    """A cell of the column "Subcellular location [CC]", or the same comments from flat text."""
    organism: str = ""
    lineage: str = ""
    """Names of taxa, joined by commas or semicolons."""


@dataclass(frozen=True, kw_only=True)
class Locations:
    """The compartments of a set of proteins, and how they were chosen."""

    labels: list[tuple[str, ...]]
    """Each protein's compartments, in the order of `COMPARTMENTS`."""
    reasons: list[str]
    """Why each protein has no label, or "" if it has one."""
    kingdom: str
    evidence: str
    """Which locations were kept: "experimental" or "any"."""
    n_experimental: int
    """How many proteins have a compartment with experimental evidence."""
    unmapped: Counter[str]
    """The locations outside the main compartments, with the number of proteins in each."""

    def summary(self) -> list[str]:
        """Return sentences that say what was kept and what was not."""
        labelled_count = sum(map(bool, self.labels))
        multilabel_count = sum(len(each) > 1 for each in self.labels)
        lines = [
            f"{labelled_count:,} of {len(self.labels):,} proteins are in the main compartments of "
            f"a {self.kingdom}; {multilabel_count:,} of them are in several.",
            "Only locations with experimental evidence were kept."
            if self.evidence == "experimental"
            else "Inferred locations were kept too. "
            f"Proteins with experimental evidence: {self.n_experimental:,}.",
        ]
        reasons = Counter(filter(None, self.reasons))
        lines += [f"{count:,} left out: {reason}." for reason, count in reasons.most_common()]
        if self.unmapped:
            top_terms = [f"{term} ({count:,})" for term, count in self.unmapped.most_common(5)]
            if remaining_count := len(self.unmapped) - len(top_terms):
                top_terms.append(f"and {remaining_count:,} more")
            lines.append(f"Locations outside the main compartments: {'; '.join(top_terms)}.")
        return lines


class _Statement(NamedTuple):
    """One location of a comment."""

    path: str
    """From the general to the particular, as in "Cytoplasm, cytoskeleton, spindle"."""
    form: str
    """The isoform or chain that it is about, or "" for the whole entry."""
    experimental: bool


def is_location_comment(cell: str) -> bool:
    """Return whether the text is a location comment of UniProt's, and not a plain label."""
    return HEADING in cell or "{ECO:" in cell


def map_locations(
    annotations: Iterable[Annotation], *, kingdom: str = "auto", evidence: str = "auto"
) -> Locations:
    """Label proteins with the main compartments that their UniProt comments name.

    Parameters
    ----------
    annotations : iterable of Annotation
        All the proteins of a set, since the "auto" choices are made for the whole of it.
    kingdom : {"auto", "eukaryote", "prokaryote"}, default="auto"
        Whose compartments to use. Proteins of another kingdom get no label.
    evidence : {"auto", "experimental", "any"}, default="auto"
        "auto" keeps only experimental locations if they label 1,000 proteins, or half of those
        that any evidence would label.
    """
    check_choice("kingdom", kingdom, "auto", *COMPARTMENTS)
    check_choice("evidence", evidence, "auto", "experimental", "any")
    proteins = list(annotations)
    comments = [each.comment for each in proteins]
    # Until 2014 there were no evidence codes, and only what was inferred was marked.
    predates_evidence_codes = not any("ECO:" in each for each in comments) and any(
        map(_INFERRED.search, comments)
    )
    all_statements = [list(_parse_statements(each, predates_evidence_codes)) for each in comments]
    canonical_statements = [_select_canonical_statements(each) for each in all_statements]
    kingdoms = _infer_kingdoms(proteins, all_statements)
    if kingdom == "auto":
        kingdom = _infer_common_kingdom(kingdoms, canonical_statements)
    canonical_statements = [
        each if protein_kingdom in ("", kingdom) else []
        for each, protein_kingdom in zip(canonical_statements, kingdoms, strict=True)
    ]

    by_any = [_map_to_compartments(each, kingdom) for each in canonical_statements]
    by_experiment = [
        _map_to_compartments((s for s in each if s.experimental), kingdom)
        for each in canonical_statements
    ]
    n_experimental = sum(map(bool, by_experiment))
    if evidence == "auto":
        min_count = min(
            _MIN_EXPERIMENTAL_COUNT, _MIN_EXPERIMENTAL_FRACTION * sum(map(bool, by_any))
        )
        evidence = "experimental" if n_experimental >= min_count else "any"
    labels = by_experiment if evidence == "experimental" else by_any

    def explain_missing_label(row: int) -> str:
        if kingdoms[row] not in ("", kingdom):
            return f"the protein is from a {kingdoms[row]}"
        if not all_statements[row]:
            return "UniProt gives no location"
        if not canonical_statements[row]:
            return "the locations are those of other isoforms or of cleaved chains"
        if not by_any[row]:
            return "no location is in a main compartment"
        return "no main compartment has experimental evidence"

    paths = (path for each in canonical_statements for path in dict.fromkeys(s.path for s in each))
    return Locations(
        labels=labels,
        reasons=["" if each else explain_missing_label(row) for row, each in enumerate(labels)],
        kingdom=kingdom,
        evidence=evidence,
        n_experimental=n_experimental,
        unmapped=Counter(path for path in paths if not _look_up_term(path, kingdom)),
    )


def _parse_statements(comments: str, predates_evidence_codes: bool) -> Iterator[_Statement]:
    """Read comments of the form "[Isoform 2]: Location {evidence}; Topology. Location. Note=…"."""
    # Evidence holds full stops and colons of its own, so only its verdict is kept.
    marked = _EVIDENCE.sub(lambda codes: "{}" if _EXPERIMENT in codes[0] else "", comments)
    # Flat text breaks its lines at spaces and after hyphens.
    for comment in " ".join(marked.split()).replace("- ", "-").split(HEADING):
        text, form = comment.partition("Note=")[0], ""
        if form_match := _FORM.match(text):
            text, form = text[form_match.end() :], form_match[1] or form_match[2]
        for sentence in text.split("."):
            location = sentence.partition(";")[0]  # The rest is topology and orientation.
            if path := _INFERRED.sub("", location).replace("{}", "").strip():
                unmarked = predates_evidence_codes and not _INFERRED.search(sentence)
                yield _Statement(path, form, unmarked or "{}" in location)


def _select_canonical_statements(statements: list[_Statement]) -> list[_Statement]:
    """Keep those about the entry's own sequence, which is nearly always its first isoform."""
    return [each for each in statements if each.form in ("", "Isoform 1")]


@cache
def _load_vocabulary() -> dict[str, dict[str, str]]:
    lines = (files("rawa_accel") / "data" / "locations.tsv").read_text("utf-8").splitlines()
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t")
    return {row["term"]: {name: cell for name, cell in row.items() if cell != "-"} for row in rows}


def _look_up_term(path: str, column: str) -> str:
    """Return the cell of the path's last known term, so that older and newer terms map too."""
    for term in reversed(path.lower().split(",")):
        if row := _load_vocabulary().get(term.strip()):
            return row.get(column, "")
    return ""


def _map_to_compartments(statements: Iterable[_Statement], kingdom: str) -> tuple[str, ...]:
    compartments = {_look_up_term(each.path, kingdom) for each in statements}
    return tuple(name for name in COMPARTMENTS[kingdom] if name in compartments)


def _infer_kingdoms(
    proteins: Sequence[Annotation], all_statements: list[list[_Statement]]
) -> list[str]:
    """Return each protein's kingdom from its lineage, or else its organism's locations, or ""."""
    sources = [protein.organism or row for row, protein in enumerate(proteins)]
    kingdom_votes: defaultdict[str | int, Counter[str]] = defaultdict(Counter)
    for source, statements in zip(sources, all_statements, strict=True):
        kingdom_votes[source].update(
            filter(None, (_look_up_term(each.path, "kingdom") for each in statements))
        )
    return [
        _DOMAINS[domain[1]]
        if (domain := _DOMAIN.search(protein.lineage))
        else max(kingdom_votes[source], key=kingdom_votes[source].__getitem__, default="")
        for protein, source in zip(proteins, sources, strict=True)
    ]


def _infer_common_kingdom(kingdoms: list[str], all_statements: list[list[_Statement]]) -> str:
    counts = Counter(
        kingdom for kingdom, each in zip(kingdoms, all_statements, strict=True) if each
    )
    eukaryotes, prokaryotes = counts["eukaryote"], counts["prokaryote"]
    if max(eukaryotes, prokaryotes) < _MIN_KINGDOM_FRACTION * (eukaryotes + prokaryotes):
        problem = (
            f"The set mixes proteins of eukaryotes ({eukaryotes:,}) and of prokaryotes "
            f"({prokaryotes:,}), whose compartments differ."
        )
    elif eukaryotes or prokaryotes:
        return "eukaryote" if eukaryotes > prokaryotes else "prokaryote"
    elif any("Cellwall" in _map_to_compartments(each, "prokaryote") for each in all_statements):
        problem = "Nothing shows the kingdom, and a cell wall is a compartment only in prokaryotes."
    else:
        return "eukaryote"  # The other kingdom would give the same classes under other names.
    raise make_error(ValueError, problem + " Set {kingdom} to eukaryote or prokaryote.")
