"""A table of small rules, keyed by op."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Rule = TypeVar("Rule")


class RuleTable(dict[str, Rule]):
    def add(self, *ops: str) -> Callable[[Rule], Rule]:
        """A decorator."""

        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return register
