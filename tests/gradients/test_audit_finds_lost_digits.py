from lastbit._tools.audit import run_section
from lastbit._tools.audit.section import Audit


def test_saturated_tanh_is_imprecise_and_nothing_fails():
    section = run_section("gradients", Audit(["numpy", "torch", "jax", "tensorflow"]))
    verdicts = {tuple(row[:2]): [cell.value for cell in row[2:]] for row in section.rows}
    assert verdicts["tanh, saturated", "bfloat16"] == ["imprecise"] * 3
    assert verdicts["tanh, near 0", "float32"] == verdicts["abs, at its kink", "bfloat16"] == ["pass"] * 3
    assert "tanh" in section.findings[0].problem
    assert {verdict for row in verdicts.values() for verdict in row} == {"pass", "imprecise"}


def test_numpy_alone_is_audited_through_autograd():
    section = run_section("gradients", Audit(["numpy"]))
    assert section.columns[2:] == ["numpy"] and section.rows[0][2].ok
