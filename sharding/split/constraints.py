"""What a call's patches allow. ComfyUI's process works it out, and the workers keep to it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..planner.inputs import TokenSplit


@dataclass
class PatchConstraints:
    """Each text names the first patch that sets that constraint, and is empty if none does."""

    on_workers: str = ""
    """The patch's code runs on the workers. It may mix rows, as NAG mixes prompt and negative
    prompt, and it may keep state, so that the call cannot be run a second time."""
    in_attention: str = ""
    """The attention kernel must see every token."""
    between_blocks: str = ""
    """Every token must be valid after each block."""
    inside_blocks: str = ""
    """No block can be split."""
    unsplit_blocks: set[str] = field(default_factory=set)
    """The blocks that must see every token, where that is not all of them."""

    @property
    def token_split(self) -> TokenSplit:
        if self.inside_blocks:
            return TokenSplit.NONE
        return TokenSplit.ULYSSES if self.in_attention else TokenSplit.ANY

    def add(
        self,
        patch: str,
        *,
        in_attention: bool = False,
        between_blocks: bool = False,
        inside_blocks: bool = False,
    ) -> None:
        """Notes a patch that runs on the workers, and where it may look at all tokens."""
        self.on_workers = self.on_workers or patch
        if in_attention:
            self.in_attention = self.in_attention or patch
        if between_blocks:
            self.between_blocks = self.between_blocks or patch
        if inside_blocks:
            self.inside_blocks = self.inside_blocks or patch
