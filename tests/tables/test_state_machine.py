"""Any sequence of operations leaves a table as it leaves the oracle."""

import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import embedloom as el
from embedloom.tables import eviction
from tests.oracle import EXTREME_KEYS, Oracle, adagrad, assert_holds

pytestmark = pytest.mark.filterwarnings("ignore:one step touches", "ignore:.*found no gradient")
small = st.integers(-20, 20)
keys = st.sampled_from(EXTREME_KEYS) | small | small.map(lambda n: n << 56)
runs = st.builds(
    lambda start, shift, count: [(start + n) << shift for n in range(count)],
    small,
    st.sampled_from([0, 32, 54]),
    st.integers(0, 70),
)
batches = (st.lists(keys, max_size=12) | runs).map(lambda k: torch.tensor(k, dtype=torch.int64))
LIMITS = [{}, {}, {"max_keys": 30}, {"max_keys": 30, "when_full": "lfu", "admit_after": 2}]


class TableAndOracle(RuleBasedStateMachine):
    @initialize(on_disk=st.booleans(), limits=st.sampled_from([*LIMITS, {"ttl_steps": 2}]))
    def start(self, on_disk, limits):
        place = {"disk_folder": tempfile.gettempdir(), "memory_budget": 1} if on_disk else {}
        self.table, self.oracle = (
            el.Embedding(3, name="t", **limits, **place),
            Oracle(3, "t", **limits),
        )
        self.optimizer = el.optim.Adagrad(self.table, lr=0.1)
        self.marked = None

    @rule(ids=batches)
    def learn(self, ids):
        gradient = torch.arange(1.0, 1 + 3 * len(ids)).view(-1, 3)
        self.table(ids).backward(gradient)
        self.oracle(ids).backward(gradient)

    @rule()
    def step(self):
        self.optimizer.step()
        self.oracle.step(adagrad, 0.1)

    @rule(ids=batches)
    def read(self, ids):
        torch.testing.assert_close(self.table(ids, read_only=True), self.oracle(ids, False))
        assert self.table.contains(ids).tolist() == [k in self.oracle.rows for k in ids.tolist()]

    @rule(ids=batches)
    def assign(self, ids):
        rows = torch.randn(len(ids), 3)
        self.table.assign(ids, rows)
        for key, row in zip(ids.tolist(), rows, strict=True):
            self.oracle.assign(key, row)

    @rule(ids=batches)
    def remove(self, ids):
        self.table.remove(ids)
        for key in ids.tolist():
            self.oracle.remove(key)

    @rule()
    def mark(self):
        self.table.table.store.track_changes("test", "mark")
        self.marked = self.snapshot()

    def snapshot(self):
        columns = self.table.table.store.read()
        columns["sum"] = self.optimizer.slots["t"]["sum"].read(0, self.table.num_keys)
        return {row[0]: row for row in zip(*(c.tolist() for c in columns.values()), strict=True)}

    @invariant()
    def agrees(self):
        assert_holds(self.table, self.oracle)

    @invariant()
    def changes_lead_from_the_mark_to_the_present(self):
        if self.marked is not None:
            changes, present = self.table.table.store.changes["test"], self.snapshot()
            left = set(changes.left().tolist())
            assert left <= self.marked.keys()
            changed = self.table.keys()[changes.mask(self.table.num_keys)].tolist()
            kept = {key: row for key, row in self.marked.items() if key not in left}
            assert kept | {key: present[key] for key in changed} == present


def test_with_eviction_by_scans():
    run_state_machine_as_test(
        TableAndOracle, settings=settings(max_examples=60, stateful_step_count=30)
    )


def test_with_the_eviction_queues_of_large_tables(monkeypatch):
    monkeypatch.setattr(eviction, "_MOST_SCANNED", 0)
    monkeypatch.setattr(eviction, "_FEWEST_QUEUED", 8)
    run_state_machine_as_test(
        TableAndOracle, settings=settings(max_examples=30, stateful_step_count=30)
    )
