"""Homology groups, on made-up families."""

import numpy as np
import pandas as pd
import pytest
from Bio.Seq import Seq
from Bio.SeqRecord import SeqRecord
from threadpoolctl import threadpool_limits

from rawa_accel.proteins._homology import BLOSUM62, SeedIndex, homology_groups
from rawa_accel.proteins._sequences import AMINO_ACIDS, MAX_RESIDUES, Protein


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def protein(rng, length=300):
    return "".join(rng.choice(list(AMINO_ACIDS), length))


def relative(rng, sequence, identity, gap_every=None):
    residues = np.where(
        rng.random(len(sequence)) < identity, list(sequence), list(protein(rng, len(sequence)))
    )
    return "".join(np.delete(residues, slice(0, None, gap_every)) if gap_every else residues)


def families(rng, count=20, size=5):
    founders = [protein(rng, rng.integers(150, 600)) for _ in range(count)]
    return [
        relative(rng, each, 0.75, rng.integers(40, 90)) for each in founders for _ in range(size)
    ]


def test_each_family_gets_its_own_group(rng):
    assert homology_groups(families(rng)).tolist() == np.repeat(range(20), 5).tolist()


def test_a_pair_that_needs_gaps_is_aligned(rng):
    first = protein(rng, 600)
    assert homology_groups([first, relative(rng, first, 0.8, gap_every=40)]).tolist() == [0, 0]


def test_unrelated_proteins_are_singletons(rng):
    assert homology_groups([protein(rng) for _ in range(500)]).tolist() == list(range(500))


def test_a_small_shared_domain_does_not_link_but_a_fragment_does(rng):
    domain = protein(rng, 40)
    first, second = domain + protein(rng, 800), protein(rng, 800) + domain
    assert homology_groups([first, second, first[300:360]]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("repeat", ["Q", "RS", "GPP"])
def test_a_shared_repeat_does_not_link(rng, repeat):
    sequences = [protein(rng, 100) + (repeat * 60)[:60] + protein(rng, 100) for _ in range(10)]
    assert homology_groups(sequences).tolist() == list(range(10))


def test_near_copies_of_a_repetitive_protein_are_linked():
    assert homology_groups(["GPP" * 90, "Q" * 200, "M" + "GPP" * 88]).tolist() == [0, 1, 0]


def test_short_and_identical_sequences():
    peptides = ["M", "MK", "m-k*", "W", "MKWVHEDRLYFC", "MKWVHEDRLYFA", "PQNSTGIADKCH"]
    assert homology_groups(peptides).tolist() == [0, 1, 1, 2, 3, 3, 4]
    assert homology_groups(["M"]).tolist() == [0]
    assert homology_groups(["MKLV"] * 1000).tolist() == [0] * 1000


def test_unknown_residues_do_not_link(rng):
    sequences = [protein(rng, 30) + "XBZUOJ" * 50 + protein(rng, 30) for _ in range(5)]
    assert homology_groups(sequences).tolist() == list(range(5))


def test_the_longest_sequences(rng):
    first, other = protein(rng, MAX_RESIDUES), protein(rng, MAX_RESIDUES)
    sequences = [first, relative(rng, first, 0.8, 70), other, "Q" * 99_000, "Q" * 98_000]
    assert homology_groups(sequences).tolist() == [0, 0, 1, 2, 2]


def test_distant_links_do_not_chain_into_a_giant_group(rng):
    domains = [protein(rng, 40) for _ in range(301)]
    chain = [domains[i] + protein(rng, 170) + domains[i + 1] for i in range(300)]
    assert 25 < np.bincount(homology_groups(chain)).max() <= 50


def test_a_close_family_is_never_split(rng):
    assert not homology_groups(families(rng, count=1, size=200)).any()


def test_neither_order_nor_threads_change_the_groups(rng):
    # So distant that only some of the links are found.
    sequences = [relative(rng, each, 0.6) for each in families(rng, count=10, size=20)]
    groups = homology_groups(sequences)
    assert 10 < groups.max() < 190
    with threadpool_limits(1):
        backwards = homology_groups(sequences[::-1])[::-1]
    assert pd.factorize(backwards)[0].tolist() == groups.tolist()


def test_ungapped_scores_match_a_plain_loop(rng):
    first = protein(rng, 80)
    sequences = [first, protein(rng, 7) + relative(rng, first, 0.5), protein(rng, 30)]
    index = SeedIndex(sequences)
    cases = [(0, 10, 1, 17), (0, 79, 1, 86), (0, 0, 2, 29), (1, 50, 2, 3), (0, 3, 1, 10)]
    expected = []
    for a, i, b, j in cases:
        best = running = 0
        back = min(i, j)
        for x, y in zip(sequences[a][i - back :], sequences[b][j - back :], strict=False):
            running = max(0, running + BLOSUM62[x][y])
            best = max(best, running)
        expected.append(best)
    matches = np.array([(index.starts[a] + i, index.starts[b] + j) for a, i, b, j in cases]).T
    assert index.compute_ungapped_scores(matches).tolist() == expected


def test_input_is_that_of_the_transformers(rng):
    sequences = families(rng, count=2, size=2)
    for given in (
        pd.Series(sequences, index=list("abcd")),
        (SeqRecord(Seq(each)) for each in sequences),
        [Protein("id", each.lower()) for each in sequences],
    ):
        assert homology_groups(given).tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="Row 1: the sequence is empty"):
        homology_groups(["MKLV", ""])


@pytest.mark.parametrize("verbose", [False, True])
def test_progress_is_shown_only_if_asked(rng, capsys, verbose):
    homology_groups(families(rng, count=2), verbose=verbose)
    assert ("Comparing" in capsys.readouterr().err) == verbose
