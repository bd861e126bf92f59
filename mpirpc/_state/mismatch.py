"""Joins what the participants of a load or a pull have found, and words what does not match."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mpirpc._memory.views import DTYPES
from mpirpc._state.match import Content, Match
from mpirpc._state.source import Saved, SavedTensor, Source, children, leaves
from mpirpc._state.values import Path, dotted
from mpirpc._text import FEW
from mpirpc.errors import StateMismatchError

_T = TypeVar("_T")


class Findings(NamedTuple):
    """What one participant's match has found, in a form that is small to send."""

    claimed: bytes  # a bit for each saved leaf: whether this participant has a place for it
    spare: bytes  # likewise: whether it may be passed over, as the head for another task may
    missing: list[str]
    unexpected: list[str]  # inside a PerRank, where no other participant could claim it
    mismatched: list[tuple[str, str]]
    warnings: list[str]
    wanted: Content  # the most important kind of thing that the state holds
    loaded: Content  # the most important kind of thing that would be loaded
    widens_bytes: bool  # whether a tensor of one byte per element would be cast

    @classmethod
    def of(cls, match: Match) -> Findings:
        ids = [id(leaf) for _, leaf in leaves(match.source.tree)]
        return cls(
            claimed=np.packbits([each in match.claimed for each in ids]).tobytes(),
            spare=np.packbits([each in match.spare for each in ids]).tobytes(),
            missing=[dotted(path) for path in match.missing],
            unexpected=match.unexpected,
            mismatched=[(dotted(path), why) for path, why in match.mismatched],
            warnings=match.warnings,
            wanted=match.wanted(),
            loaded=match.loaded,
            widens_bytes=any(
                DTYPES[stored.dtype].itemsize == 1 < into.itemsize
                for stored, _, into in match.reads
            ),
        )


class Mismatches:
    """The findings of all participants, on the leader. It is true if anything does not match.

    `name_ranks` gives the start of a line that concerns only some of the participants.
    """

    def __init__(
        self,
        source: Source,
        findings: Mapping[int, Findings],
        name_ranks: Callable[[Sequence[int]], str],
    ) -> None:
        self._source, self._findings, self._name_ranks = source, findings, name_ranks
        self.claimed = joined(np.bitwise_or, [found.claimed for found in findings.values()])
        spare = [found.spare for found in findings.values()]
        excused = joined(np.bitwise_or, [self.claimed, *spare])
        unclaimed, _ = _unclaimed(source.tree, (), iter(bits(excused)))
        inside_per_rank = with_ranks({rank: f.unexpected for rank, f in findings.items()})
        self.unexpected = [*(dotted(path) for path in unclaimed if path), *inside_per_rank]
        self.missing = with_ranks({rank: f.missing for rank, f in findings.items()})
        self.mismatched = with_ranks({rank: f.mismatched for rank, f in findings.items()})
        self.warnings = list(with_ranks({rank: f.warnings for rank, f in findings.items()}))
        if excused != self.claimed:
            is_spare = bits(joined(np.bitwise_xor, [excused, self.claimed]))
            keys = [dotted(path) for path, _ in itertools.compress(leaves(source.tree), is_spare)]
            self.warnings.append(f"the model has no layer for {_some(keys)}, which were left out")

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)

    def why_never(self) -> str:
        """Return why even `strict=False` must not load this, or "" if it may."""
        everyone = self._findings.values()
        wanted = max(Content.VALUES, *(found.wanted for found in everyone))
        if self and max(found.loaded for found in everyone) < wanted:
            what = {Content.WEIGHTS: "weight of the state's modules", Content.TENSORS: "tensor"}
            return (
                f"No {what.get(wanted, 'key')} matches what was {self._source.verb}."
                f"{self._where_they_are()}"
            )
        if any(found.widens_bytes for found in everyone) and (scale := self._unused_scale()):
            return (
                f"The weights beside {scale!r} are quantized, and would be wrong without that "
                "scale. Load them into a model that is quantized in the same way, or convert them "
                "with the library that wrote them."
            )
        return ""

    def _where_they_are(self) -> str:
        """Return a hint if a missing key was saved under a longer name, as in a Lightning file."""
        for key in list(self.missing)[:1]:
            for path, _ in leaves(self._source.tree):
                if (name := dotted(path)).endswith(f".{key}"):
                    nest = name.removesuffix(f".{key}").split(".")
                    example = "".join(f"{{{part!r}: " for part in nest) + "state" + "}" * len(nest)
                    return f" {key!r} is there as {name!r}, which {example} would match."
        return ""

    def _unused_scale(self) -> str:
        """Return an unclaimed key that looks like the scale of a claimed 8-bit tensor, or ""."""
        quantized, scales = set(), []
        for (path, leaf), is_claimed in zip(
            leaves(self._source.tree), bits(self.claimed), strict=False
        ):
            if isinstance(leaf, SavedTensor):
                layer, _, name = dotted(path).rpartition(".")
                if is_claimed and DTYPES[leaf.stored.dtype].itemsize == 1:
                    quantized.add(layer)
                elif not is_claimed and ("scale" in name or name == "SCB"):  # bitsandbytes' name
                    scales.append((layer, dotted(path)))
        return next((key for layer, key in scales if layer in quantized), "")

    def error(self, heading: str, more: Sequence[str] = (), advice: str = "") -> StateMismatchError:
        """Return the error that lists everything. `advice` is given only if it would work."""

        def on(ranks: list[int]) -> str:
            return "" if len(ranks) == len(self._findings) else self._name_ranks(ranks)

        lines = [
            *(f"{on(ranks)}{key!r} {self._source.lacks}" for key, ranks in self.missing.items()),
            *(f"{key!r} is unexpected: the state has no such key" for key in self.unexpected),
            *(f"{on(ranks)}{key!r} {why}" for (key, why), ranks in self.mismatched.items()),
            *more,
        ]
        ending = self.why_never() or advice
        return StateMismatchError("\n".join(["\n  ".join([heading, *lines]), ending]).rstrip())

    def strict_advice(self) -> str:
        if self.missing or self.mismatched:
            return (
                "Pass strict=False only if the state's keys above may keep the values that they "
                "have now."
            )
        return "Pass strict=False only if the state does not need the keys above."

    def left_out(self) -> str:
        """Return one sentence that names the keys that `strict=False` has left out."""
        kept = [*self.missing, *(key for key, _ in self.mismatched)]
        parts = [
            f"{what}: {_some(keys)}"
            for what, keys in [
                ("the state keeps its old values of", kept),
                (f"{self._source.verb}, but not in the state", self.unexpected),
            ]
            if keys
        ]
        return "; ".join(parts)


def joined(operation: np.ufunc, masks: Sequence[bytes]) -> bytes:
    """Combine rows of packed bits."""
    return functools.reduce(operation, (np.frombuffer(each, np.uint8) for each in masks)).tobytes()


def bits(packed: bytes) -> list[int]:
    return np.unpackbits(np.frombuffer(packed, np.uint8)).tolist()


def with_ranks(lists: Mapping[int, list[_T]]) -> dict[_T, list[int]]:
    """Turn each rank's list of items into each item's list of ranks."""
    ranks: dict[_T, list[int]] = defaultdict(list)
    for rank, items in lists.items():
        for item in dict.fromkeys(items):
            ranks[item].append(rank)
    return ranks


def _some(keys: Sequence[str], most: int = 4 * FEW) -> str:
    rest = f" and {len(keys) - most} more" if len(keys) > most else ""
    return ", ".join(map(repr, keys[:most])) + rest


def _unclaimed(node: Saved, path: Path, claimed: Iterator[int]) -> tuple[list[Path], bool]:
    """Return the topmost paths that hold no claimed leaf, and whether `node` holds none."""
    below = [_unclaimed(child, (*path, key), claimed) for key, child in children(node)]
    is_unused = all(is_all for _, is_all in below) if below else not next(claimed)
    if is_unused and (path or not below):
        return [path], True
    return [place for places, _ in below for place in places], False
