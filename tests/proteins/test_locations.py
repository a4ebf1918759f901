"""UniProt's comments and flat text, from made-up entries."""

import runpy
from pathlib import Path

import pytest

from rawa_accel.proteins._locations import COMPARTMENTS, Annotation, _load_vocabulary, map_locations

H = "SUBCELLULAR LOCATION: "
SEEN = "{ECO:0000269|PubMed:1, ECO:0000305|Ref.2}"
GUESSED = "{ECO:0000250|UniProtKB:P00001}"


def map_comments(*comments, **options):
    return map_locations(map(Annotation, comments), **options)


@pytest.mark.parametrize(
    ("comment", "labels"),
    [
        (f"{H}Nucleus, nucleolus {SEEN}. Cytoplasm, cytosol.", ("Cytoplasm", "Nucleus")),
        ("Nucleus speckle", ("Nucleus",)),
        (f"{H}Golgi apparatus membrane; Lipid-anchor; Cytoplasmic side.", ("Golgi apparatus",)),
        (f"{H}Secreted. Note=Not in the Nucleus. Cytoplasm: unclear. {SEEN}.", ("Extracellular",)),
        (f"{H}Plastid, chloroplast thylakoid membrane (By similarity).", ("Plastid",)),
        (f"{H}Vacuole membrane. Late endosome. Lysosome.", ("Lysosome/Vacuole",)),
        (f"{H}Cell projection, ruffle membrane. Cell projection, axon.", ("Cell membrane",)),
        (f"{H}Cell junction, synapse, postsynaptic cell membrane.", ("Cell membrane",)),
        (f"{H}Mitochondrion, term of the future.", ("Mitochondrion",)),
        (f"{H}Endoplasmic reticulum- Golgi intermediate\ncompartment.", ("Endoplasmic reticulum",)),
        (f"{H}Cytoplasmic vesicle. Host nucleus. Membrane.", ()),
        (f"{H}Nucleus. Note=Mostly.; {H}[Isoform 2]: Cytoplasm.", ("Nucleus",)),
        (f"{H}[Isoform 1]: Nucleus.; {H}[Isoform 10]: Cytoplasm.", ("Nucleus",)),
        (f"{H}Isoform 1: Peroxisome. {H}Isoform 2: Cytoplasm.", ("Peroxisome",)),
        (f"{H}Cell membrane. {H}[Soluble form 1.2 [x]]: Secreted.", ("Cell membrane",)),
    ],
)
def test_eukaryotic_comments(comment, labels):
    assert map_comments(comment, kingdom="eukaryote", evidence="any").labels == [labels]


def test_prokaryotic_comments():
    result = map_comments(
        f"{H}Cytoplasm, nucleoid.",
        f"{H}Cell inner membrane; Peripheral membrane protein; Periplasmic side.",
        f"{H}Periplasm.",
        f"{H}Cell outer membrane; Lipid-anchor.",
        f"{H}Secreted, cell wall, S-layer; Peptidoglycan-anchor.",
        f"{H}Secreted. Cell surface.",
    )
    assert result.labels == [(name,) for name in COMPARTMENTS["prokaryote"]]


@pytest.mark.parametrize("kingdom", COMPARTMENTS)
def test_the_shipped_table_names_just_the_compartments(kingdom):
    names = {row[kingdom] for row in _load_vocabulary().values() if kingdom in row}
    assert names == set(COMPARTMENTS[kingdom])


def test_evidence_belongs_to_one_location():
    comment = (
        f"{H}Nucleus {SEEN}. Cell membrane {GUESSED}; Lipid-anchor {SEEN}. Cytoplasm. "
        f"Note=Shuttles. {SEEN}."
    )
    assert map_comments(comment).labels == [("Nucleus",)]
    assert map_comments(comment, evidence="any").labels == [
        ("Cytoplasm", "Nucleus", "Cell membrane")
    ]


def test_before_evidence_codes_what_is_unmarked_is_experimental():
    old = f"{H}Nucleus. Cytoplasm (Probable). Cell membrane; Lipid-anchor (Potential)."
    assert map_comments(old).labels == [("Nucleus",)]
    assert map_comments(f"{H}Nucleus.", evidence="experimental").labels == [()]


@pytest.mark.parametrize(
    ("seen", "guessed", "evidence"),
    [(5, 5, "experimental"), (4, 5, "any"), (1000, 3000, "experimental"), (999, 3000, "any")],
)
def test_experimental_evidence_alone_is_kept_if_there_is_enough(seen, guessed, evidence):
    result = map_comments(*[f"{H}Nucleus {SEEN}."] * seen, *[f"{H}Nucleus {GUESSED}."] * guessed)
    assert (result.evidence, result.n_experimental) == (evidence, seen)
    assert sum(map(bool, result.labels)) == seen + guessed * (evidence == "any")


def test_each_protein_without_a_label_has_a_reason():
    result = map_comments(
        f"{H}Nucleus {SEEN}. Cytoplasm {SEEN}. Midbody.",
        "",
        f"{H}Note=Everywhere.",
        f"{H}[Isoform 2]: Nucleus {SEEN}.",
        f"{H}Midbody {SEEN}.",
        f"{H}Nucleus {GUESSED}.",
    )
    assert [bool(reason) for reason in result.reasons] == [False] + [True] * 5
    assert result.summary() == [
        "1 of 6 proteins are in the main compartments of a eukaryote; 1 of them are in several.",
        "Only locations with experimental evidence were kept.",
        "2 left out: UniProt gives no location.",
        "1 left out: the locations are those of other isoforms or of cleaved chains.",
        "1 left out: no location is in a main compartment.",
        "1 left out: no main compartment has experimental evidence.",
        "Locations outside the main compartments: Midbody (2).",
    ]


@pytest.mark.parametrize(
    ("lineage", "label"),
    [
        ("Bacteria; Bacillota", "Cellwall"),
        ("cellular organisms (no rank), Archaea (superkingdom), Halobacteria (class)", "Cellwall"),
        ("cellular organisms, Eukaryota, Fungi", "Extracellular"),
    ],
)
def test_the_lineage_gives_the_kingdom(lineage, label):
    protein = Annotation(f"{H}Secreted, cell wall.", lineage=lineage)
    assert map_locations([protein]).labels == [(label,)]


def test_a_mixed_set_needs_a_kingdom_and_leaves_the_other_out():
    proteins = [
        Annotation(f"{H}Nucleus.", "Yeast"),
        Annotation(f"{H}Cytoplasm.", "Yeast"),
        Annotation(f"{H}Periplasm.", "E. coli"),
        Annotation(f"{H}Cytoplasm.", "E. coli"),
        Annotation(f"{H}Secreted.", "Phage", "Viruses; Duplodnaviria"),
    ]
    with pytest.raises(ValueError, match=r"eukaryotes \(2\) and of prokaryotes \(2\).*Set kingdom"):
        map_locations(proteins)
    result = map_locations(proteins, kingdom="prokaryote")
    assert result.labels == [(), (), ("Periplasmic",), ("Cytoplasmic",), ()]
    assert result.reasons[1::3] == [
        "the protein is from a eukaryote",
        "the protein is from a virus",
    ]


def test_single_foreign_term_does_not_change_kingdom():
    assert map_comments(*[f"{H}Periplasm."] * 20, f"{H}Nucleus.").kingdom == "prokaryote"


def test_an_unknown_kingdom_is_an_error_only_where_it_changes_the_classes():
    assert map_comments(f"{H}Cytoplasm.", f"{H}Secreted.").labels == [
        ("Cytoplasm",),
        ("Extracellular",),
    ]
    with pytest.raises(ValueError, match="Nothing shows the kingdom"):
        map_comments(f"{H}Cytoplasm.", f"{H}Secreted, cell wall.")


@pytest.mark.parametrize("option", ["kingdom", "evidence"])
def test_a_wrong_option_is_named(option):
    with pytest.raises(ValueError, match=f"{option} must be one of 'auto', .*'plant'"):
        map_comments("", **{option: "plant"})


def test_the_table_is_derived_from_the_nearest_ancestor():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "derive_locations.py"))
    vocabulary = (
        "Release:     2000_01 of 1-Jan-2000\n"
        "ID   Cell wall.\nSL   Secreted, cell wall.\nHP   Secreted.\n//\n"
        "ID   Thick wall.\nSL   Secreted, cell wall,\nSL   thick layer.\nHI   Cell wall.\n//\n"
        "ID   Dot.\nSL   Dot.\nHP   Nucleus.\n//\n"
        "ID   Elsewhere.\nSL   Elsewhere.\n//\n"
        "IT   Anchor.\nSL   Anchor.\nHI   Cell membrane.\n//\n"
    )
    assert list(script["generate_table_lines"](vocabulary))[3:] == [
        "cell wall\tExtracellular\tCellwall\t-",
        "dot\tNucleus\t-\teukaryote",
        "thick layer\tExtracellular\tCellwall\t-",
    ]
