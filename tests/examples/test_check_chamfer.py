from examples import check_chamfer


def test_the_ported_chamfer_distance_counts_only_the_first_example(capsys):
    ported, mended = check_chamfer.main(clouds=4, points=5)
    [finding] = ported.findings
    assert (finding.kind, finding.examples) == ("ignored_examples", (1, 2, 3))
    assert "1, 2 and 3" in finding.message
    assert "wrong_derivative" in ported.verified
    assert not mended.findings and not mended.undecided
    printed = capsys.readouterr().out
    assert "1 problem found." in printed and "No problems found." in printed
