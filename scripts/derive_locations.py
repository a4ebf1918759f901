"""Write rawa_accel/data/locations.tsv from UniProt's vocabulary of subcellular locations.

    python scripts/derive_locations.py subcell.txt > rawa_accel/data/locations.tsv

UniProt publishes the vocabulary as docs/subcell.txt in each release.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# A term belongs to the compartment of its nearest ancestor here, by "is a" and "part of".
EUKARYOTE = {
    "Cytoplasm": "Cytoplasm",
    "Nucleus": "Nucleus",
    "Secreted": "Extracellular",
    "Cell membrane": "Cell membrane",
    "Mitochondrion": "Mitochondrion",
    "Plastid": "Plastid",
    "Endoplasmic reticulum": "Endoplasmic reticulum",
    "Lysosome": "Lysosome/Vacuole",
    "Vacuole": "Lysosome/Vacuole",
    "Golgi apparatus": "Golgi apparatus",
    "Peroxisome": "Peroxisome",
    # UniProt's hierarchy puts these under none of the above. DeepLoc 2's labels count them so.
    "Cytoplasmic granule": "Cytoplasm",
    "Chromosome": "Nucleus",
    "Caveola": "Cell membrane",
    "Cell surface": "Cell membrane",
    "Cleavage furrow": "Cell membrane",
    "Endoplasmic reticulum-Golgi intermediate compartment": "Endoplasmic reticulum",
    "Sarcoplasmic reticulum": "Endoplasmic reticulum",
    "Endosome": "Lysosome/Vacuole",
    "Phagosome": "Lysosome/Vacuole",
}
PROKARYOTE = {
    "Cytoplasm": "Cytoplasmic",
    "Cell membrane": "CytoplasmicMembrane",
    "Periplasm": "Periplasmic",
    "Cell outer membrane": "OuterMembrane",
    "Cell wall": "Cellwall",
    "Secreted": "Extracellular",
}
SHARED_TERMS = {*PROKARYOTE, "Cell surface", "Chromosome", "Cytoplasmic granule"}
# Terms under these show which kind of cell a protein is from.
KINGDOM = dict.fromkeys(EUKARYOTE.keys() - SHARED_TERMS, "eukaryote") | dict.fromkeys(
    [
        "Archaeal flagellum",
        "Bacterial flagellum",
        "Bacterial microcompartment",
        "Cell inner membrane",
        "Cell outer membrane",
        "Cellular thylakoid",
        "Fimbrium",
        "Nucleoid",
        "Periplasm",
        "S-layer",
    ],
    "prokaryote",
)


def find_ancestor_value(term: str, parents: dict[str, list[str]], values: dict[str, str]) -> str:
    """Return the value of the term's nearest ancestor that has one, or "" if none has."""
    level = {term}
    while level:
        if found := {values[each] for each in level & values.keys()}:
            if len(found) > 1:
                raise ValueError(f"{term} is equally near to {sorted(found)}.")
            return found.pop()
        level = {parent for each in level for parent in parents.get(each, ())}
    return ""


def generate_table_lines(vocabulary: str) -> Iterator[str]:
    """Yield the lines of locations.tsv from the text of subcell.txt."""
    parents, term_by_name = {}, {}
    for entry in re.findall(r"^ID   .*?^//", vocabulary, re.MULTILINE | re.DOTALL):
        fields = defaultdict(list)
        for line in entry.splitlines():
            fields[line[:2]].append(line[5:].removesuffix("."))
        term = fields["ID"][0]
        parents[term] = fields["HI"] + fields["HP"]
        # A comment gives a path such as "Nucleus, gem", whose end is not always the term's name.
        term_by_name[" ".join(fields["SL"]).split(", ")[-1].lower()] = term
    release = re.search(r"^Release: +(\S+)", vocabulary, re.MULTILINE)
    if not release or not parents:
        raise ValueError("This is not UniProt's subcell.txt.")
    yield f"# Derived from subcell.txt {release[1]}, by the UniProt Consortium (www.uniprot.org)."
    yield "# Licence: CC BY 4.0. Written by scripts/derive_locations.py; do not edit."
    yield "term\teukaryote\tprokaryote\tkingdom"
    for name, term in sorted(term_by_name.items()):
        cells = [
            find_ancestor_value(term, parents, each) for each in (EUKARYOTE, PROKARYOTE, KINGDOM)
        ]
        if any(cells):
            yield "\t".join([name, *(cell or "-" for cell in cells)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Derive the table of compartments.")
    parser.add_argument("vocabulary", type=Path, help="the path of UniProt's subcell.txt")
    print(*generate_table_lines(parser.parse_args().vocabulary.read_text("utf-8")), sep="\n")
