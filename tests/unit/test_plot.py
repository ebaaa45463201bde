import re

from opweave.bench import plot
from opweave.bench.report import Report


def test_a_plot_has_a_panel_for_each_report_and_rank(tmp_path):
    rows = [
        {"Rank": rank, "Tokens": tokens, "Adapters": adapters, "Floor": 1.0, "cuBLAS": 2.0, "opweave": 3.0}
        for rank in (16, 64)
        for tokens, adapters in ((1, 1), (32, 8), (32, 32), (2048, 8))
    ]
    reports = [
        Report("alone", rows, series=["Floor", "opweave"]),
        Report("fused", rows, series=["Floor", "cuBLAS", "opweave"], relative_to="cuBLAS"),
    ]
    plot.draw(reports, "Some GPU", tmp_path / "plot.svg")
    labels = set(re.findall(r"<!-- (.*?) -->", (tmp_path / "plot.svg").read_text()))
    assert {f"{title}, rank {rank}" for title in ("alone", "fused") for rank in (16, 64)} <= labels
    assert {"Floor", "opweave", "2048", "Time over cuBLAS with no LoRA"} <= labels
