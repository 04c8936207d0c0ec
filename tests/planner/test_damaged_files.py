"""However a plan file is damaged, it gives a report or an error that names it."""

import json
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support import ROOT

from teraio_lightning import ConfigError
from teraio_lightning.planner.files import load_trace
from teraio_lightning.reporting.perfetto import trace_events
from teraio_lightning.reporting.timeline import Timeline

RELEASED = (ROOT / "tests/data/plan-v1.json").read_text()
VALUES = st.sampled_from(
    [None, 0, 1, -1, 7, 40, 10**6, 10**30, 1e-300, float("nan"), "", "weights", True, [], {}, [0]]
)


class Damage(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.file = json.loads(RELEASED)
        self.before = RELEASED

    def place(self, data):
        """Any container and one of its keys, mostly deep inside the trace."""
        self.before = json.dumps(self.file)
        node = self.file["trace"] if data.draw(st.integers(0, 3)) else self.file
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (isinstance(node[key], dict | list) and node[key]) or not data.draw(st.integers(0, 9)):
                return node, key
            node = node[key]

    @rule(data=st.data(), value=VALUES)
    def overwrite(self, data, value):
        node, key = self.place(data)
        node[key] = value

    @rule(data=st.data(), step=st.sampled_from([-2, -1, 1, 5]))
    def nudge(self, data, step):
        node, key = self.place(data)
        node[key] = node[key] + step if type(node[key]) is int else node[key]

    @rule(data=st.data())
    def delete(self, data):
        node, key = self.place(data)
        del node[key]

    @invariant()
    def it_opens_or_is_named(self):
        Path("plan.json").write_text(json.dumps(self.file))
        try:
            stored = load_trace(Path("plan.json")).planned()
        except ConfigError as error:
            assert "plan.json is not a usable" in str(error)
            self.file = json.loads(self.before)  # so that damage which passes piles up
        else:
            assert list(trace_events(stored, Timeline(stored)))


def test_damaged_plan_files(request):
    options = {
        "derandomize": True,
        "deadline": None,
        "database": None,
        "suppress_health_check": list(HealthCheck),
    }
    examples = request.config.getoption("--programs") // 2
    run_state_machine_as_test(
        Damage, settings=settings(max_examples=examples, stateful_step_count=12, **options)
    )
