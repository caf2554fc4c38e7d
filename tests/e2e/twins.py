"""Twins from bench/, with their oracles, each made when a test first asks for it."""

from dataclasses import dataclass, field
from pathlib import Path

import agree
import agree_all

from harness import ROOT, Millrace


@dataclass(frozen=True)
class Prepared:
    model: Path
    expanded: Path  # the same weights as F32
    oracle: Path


@dataclass(frozen=True)
class Twins:
    millrace: Millrace
    peer: Path
    folder: Path
    written: dict[str, Prepared] = field(default_factory=dict)

    def __post_init__(self) -> None:
        agree.call(ROOT / "bench/get_peer.sh", self.peer, "--no-archive")

    def __getitem__(self, name: str) -> Prepared:
        if name not in self.written:
            model = agree_all.write(agree_all.TWINS[name], self.peer, self.folder, self.folder)
            self.written[name] = Prepared(model, model.with_suffix(".f32"), model.with_suffix(".npz"))
            agree.expand(self.peer, model, self.written[name].expanded)
        return self.written[name]

    def oracle(self, name: str) -> Path:
        twin = self[name]
        if not twin.oracle.exists():
            agree.save_oracle(self.peer, twin.model, twin.expanded, agree.TOKENS, agree.SEED, twin.oracle)
        return twin.oracle

    def assert_agrees(self, name: str, devices: str, *flags: object) -> None:
        """`flags` go after the arguments that agree.py gives."""
        command = ["bash", "-c", f'exec "$0" "$@" {" ".join(map(str, flags))}', self.millrace.path]
        passed, figures = agree.judge(command, devices, self[name].model, self[name].expanded, self.oracle(name))
        assert passed, figures
